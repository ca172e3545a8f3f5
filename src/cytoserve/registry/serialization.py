"""Stores a trained model as a directory of JSON, safetensors, ONNX and npz files. None of them is code or a pickle."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cytoserve.engine.predictor import Predictor
from cytoserve.errors import CytoserveError, UnavailableError
from cytoserve.models.card import TrainedModel, Weights
from cytoserve.registry.reference_outputs import compute_reference_outputs, verify_reference_outputs
from cytoserve.registry.schema import decode_card, encode_card

CARD_FILE = "model.json"
CHECKSUM_FILE = "checksums.json"
REFERENCE_FILE = "reference.json"
HEALTHY_CELLS_FILE = "healthy.npz"
WEIGHT_FILES = ("weights.safetensors", "cells.onnx", "head.onnx")


def save_model(model: TrainedModel, directory: Path) -> None:
    """Write `model` to `directory`, with its reference outputs and a checksum for each file."""
    files = {
        CARD_FILE: encode_card(model.card),
        REFERENCE_FILE: json.dumps(compute_reference_outputs(Predictor.from_model(model, "cpu"))).encode(),
    }
    for tube_index, weights in enumerate(model.weights):
        tube_files = dict(zip(WEIGHT_FILES, (weights.safetensors, weights.cells_onnx, weights.head_onnx), strict=True))
        tube_files |= {f"{name}.onnx": graph for name, graph in weights.uncertainty_onnx.items()}
        if weights.healthy_cells is not None:
            tube_files[HEALTHY_CELLS_FILE] = weights.healthy_cells
        files |= {_get_tube_file_name(tube_index, name): content for name, content in tube_files.items()}
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    files[CHECKSUM_FILE] = json.dumps(checksums, indent=1).encode()
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)


def load_model(directory: Path) -> TrainedModel:
    """Read a model that this or an earlier release stored.

    Raises:
        UnavailableError: `broken_model` if a file is missing or corrupt, or `newer_model` for a later format.
    """
    with _report_corruption():
        card = decode_card(_read_verified(directory, CARD_FILE))
        weights = []
        for index, tube in enumerate(card.tubes):
            tensors, cells, head = (
                _read_verified(directory, _get_tube_file_name(index, name)) for name in WEIGHT_FILES
            )
            uncertainty = {
                name: _read_verified(directory, _get_tube_file_name(index, f"{name}.onnx"))
                for name in tube.uncertainty_functions
            }
            healthy_file = _get_tube_file_name(index, HEALTHY_CELLS_FILE)
            healthy_cells = (
                _read_verified(directory, healthy_file) if healthy_file in _read_checksums(directory) else None
            )
            weights.append(Weights(tensors, cells, head, uncertainty, healthy_cells))
        return TrainedModel(card, weights)


def load_predictor(directory: Path, device: str | None, name: str | None, version: int | None) -> Predictor:
    """Load a stored model on `device`, and verify that it reproduces its reference outputs there."""
    model = load_model(directory)
    with _report_corruption():
        predictor = Predictor.from_model(model, device, name, version)
        verify_reference_outputs(predictor, json.loads(_read_verified(directory, REFERENCE_FILE)))
    return predictor


@contextmanager
def _report_corruption() -> Iterator[None]:
    try:
        yield
    except CytoserveError, ModuleNotFoundError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        cause = error.strerror if isinstance(error, OSError) else error
        raise UnavailableError(
            "broken_model", f"the stored model is damaged ({cause}). Restore it, or use another version."
        ) from error


def _read_checksums(directory: Path) -> dict[str, str]:
    return dict(json.loads((directory / CHECKSUM_FILE).read_bytes()))


def _read_verified(directory: Path, name: str) -> bytes:
    # Weights with a flipped bit would still load, and give wrong predictions.
    content = (directory / name).read_bytes()
    if hashlib.sha256(content).hexdigest() != _read_checksums(directory)[name]:
        raise ValueError(f"{name} does not match its checksum")
    return content


def _get_tube_file_name(tube_index: int, name: str) -> str:
    return f"tube{tube_index + 1}.{name}"
