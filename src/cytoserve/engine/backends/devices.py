"""Selects the backend: torch on a GPU, and ONNX Runtime on a CPU."""

import ctypes
import importlib.util
import os
import re
import sys

from cytoserve.engine.backends.protocol import Backend
from cytoserve.errors import InputError, UnavailableError
from cytoserve.models.card import TrainedModel


def choose_device(requested: str | None = None) -> str:
    """Resolve `requested`, or else `CYTOSERVE_DEVICE`, to `cpu`, `torch-cpu`, `cuda` or `cuda:N`.

    Raises:
        InputError: `bad_option`, if it is not a device name.
        UnavailableError: `no_gpu`, if it names a GPU that torch does not see.
    """
    device = str(requested if requested not in (None, "") else os.environ.get("CYTOSERVE_DEVICE") or "auto").lower()
    if not re.fullmatch(r"auto|cpu|torch-cpu|cuda(:\d+)?", device):
        raise InputError("bad_option", f"{device} is not a device. Use auto, cpu, cuda, cuda:N or torch-cpu.")
    if device == "auto":
        return "cuda" if _count_gpus() else "cpu"
    if device.startswith("cuda") and int(device.partition(":")[2] or 0) >= _count_gpus():
        raise UnavailableError("no_gpu", f"the device is set to {device}, but torch sees no such GPU. Use auto or cpu.")
    return device


def create_backends(model: TrainedModel, device: str) -> list[Backend]:
    """Create a backend for each tube of `model`, on a `device` returned by `choose_device`."""
    if device == "cpu":
        from cytoserve.engine.backends.onnx import OnnxBackend

        return [OnnxBackend(weights) for weights in model.weights]
    from cytoserve.engine.backends.torch import TorchBackend

    return [
        TorchBackend.from_weights(model.card, tube, weights, device.removeprefix("torch-"))
        for tube, weights in zip(model.card.tubes, model.weights, strict=True)
    ]


def _count_gpus() -> int:
    # Loading the driver first avoids the slow import of torch on a machine without a GPU.
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    if importlib.util.find_spec("torch") is None:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
