"""The stored form of a model card: every key of `model.json`, and the migrations from earlier format versions.

The dataclasses can be renamed freely, because only `STORED_KEYS` decides what is written. A card with a missing or an
unknown key is rejected, so a field never takes its default silently.
"""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeAliasType, get_args, get_origin, get_type_hints

import pydantic

from cytoserve.data.channels import Marker
from cytoserve.data.sample import Spillover
from cytoserve.errors import UnavailableError
from cytoserve.models.attribution import AttentionAttribution
from cytoserve.models.card import ModelCard, Shape, TrainingRecord, Tube
from cytoserve.models.pooling import GroupPool, HistogramPool, JoinedPool, MeanPool, PoolPart
from cytoserve.postprocessing.burden.limits import BurdenLimits, PredictionInterval, ThresholdCalibration
from cytoserve.postprocessing.calibration.parameters import Calibration
from cytoserve.postprocessing.quality.reference import DriftReference, ExpectedRange
from cytoserve.postprocessing.surrogate_gates.gates import (
    Agreement,
    Bound,
    ClusterCheck,
    Gating,
    Population,
    SampleFractions,
)
from cytoserve.preprocessing.compensation import Compensation
from cytoserve.preprocessing.covariates import Covariate
from cytoserve.preprocessing.expression import Expression
from cytoserve.preprocessing.expression_scale import ExpressionLevels, Normalisation
from cytoserve.preprocessing.filters import Cleanup, Doublets
from cytoserve.preprocessing.gates import Gate
from cytoserve.preprocessing.panel import Panel
from cytoserve.preprocessing.scale import ScaleRange
from cytoserve.preprocessing.transforms import Transform

FORMAT_VERSION = 2
VERSION_KEY = "format_version"


def _map_keys(same_names: str = "", /, **field_names: str) -> dict[str, str]:
    """Map stored keys to field names: each word of `same_names` to itself, and each keyword to its value."""
    return {name: name for name in same_names.split()} | field_names


STORED_KEYS: dict[type, dict[str, str]] = {
    ModelCard: _map_keys(
        "variant settings classes tubes calibration visits covariates burden_tube importances training"
    ),
    TrainingRecord: _map_keys("fingerprint sample_hashes subjects cases seed metrics"),
    Calibration: _map_keys("weights biases", fitted="is_fitted"),
    Covariate: _map_keys("name levels mean deviation"),
    Tube: _map_keys(
        "name panel shape pool attribution findings detail_names limits importances gating",
        explained="explained_markers",
        familiarity="drift_reference",
        uncertainty="uncertainty_functions",
    ),
    Shape: _map_keys("markers classes visits covariates cell_types"),
    AttentionAttribution: _map_keys("kind"),
    # The panel
    Panel: _map_keys(
        "markers compensation transforms means deviations scale cleanup expression cell_type_column cell_types",
        varied_markers="hash_markers",
    ),
    Marker: _map_keys("name detector aliases other_detectors"),
    Compensation: _map_keys("rule matrix identity_tolerance"),
    Spillover: _map_keys("detectors matrix"),
    Transform: _map_keys("kind parameter"),
    ScaleRange: _map_keys("markers tolerance", typical="reference_levels", most_rise="max_increase"),
    Cleanup: _map_keys("channels time ceilings doublets gates"),
    Doublets: _map_keys("area height", largest_ratio="max_ratio"),
    Gate: _map_keys("marker", above="lower_bound", below="upper_bound"),
    Expression: _map_keys("matrix sample_column counts signed normalisation levels", count_shares="count_fractions"),
    Normalisation: _map_keys("total log_base"),
    ExpressionLevels: _map_keys("markers reference_levels tolerance"),
    # Pools
    MeanPool: _map_keys("kind"),
    GroupPool: _map_keys("kind", groups="group_count"),
    HistogramPool: _map_keys("low high levels statistic kind", bins="bin_count"),
    JoinedPool: _map_keys("parts kind"),
    PoolPart: _map_keys("pool", first="start", outputs="output_count"),
    # Burden limits
    BurdenLimits: _map_keys(
        "detection_cells quantification_cells adequate_cells unseen_phenotype_count typical_cell_count",
        readings="calibrations",
        healthy_subjects="healthy_subject_count",
    ),
    ThresholdCalibration: _map_keys("threshold blank recovery"),
    PredictionInterval: _map_keys("low high", middle="centre"),
    # Quality
    DriftReference: _map_keys(
        "centres", fewest_cells="min_cell_count", reach="novelty_threshold", ranges="class_ranges"
    ),
    ExpectedRange: _map_keys(
        lowest_shifts="min_shifts",
        highest_shifts="max_shifts",
        most_novel="max_novel_fraction",
        most_lost="max_lost_fraction",
    ),
    # Surrogate gates
    Gating: _map_keys(
        "threshold per_cell populations agreements fitted held_out clusters samples",
        reference_share="reference_fraction",
    ),
    Population: _map_keys("bounds"),
    Bound: _map_keys("marker low high"),
    Agreement: _map_keys("precision recall"),
    ClusterCheck: _map_keys("agreement", clusters="cluster_count", specific="specific_count"),
    SampleFractions: _map_keys("label high populations specific_clusters"),
}


def _migrate_from_version_1(stored: dict[str, Any]) -> None:
    for tube in stored["tubes"]:
        tube["attribution"] = {"kind": "attention"} if "cell_type_attention" in tube["detail_names"] else None
        if tube["limits"] is not None:
            tube["limits"] |= {"unseen_phenotype_count": 0, "typical_cell_count": 0}
        panel = tube["panel"]
        panel["compensation"]["identity_tolerance"] = 1e-8
        panel["expression"] |= dict.fromkeys(["signed", "normalisation", "levels"])
        for marker in (*panel["markers"], *panel.get("cleanup", {}).get("channels", [])):
            marker["other_detectors"] = []


MIGRATIONS: dict[int, Callable[[dict[str, Any]], None]] = {1: _migrate_from_version_1}
"""By format version: the function that converts a stored card, in place, to the next version."""


def encode_card(card: ModelCard) -> bytes:
    """Return the content of `model.json`, in the current format version."""
    return _get_json_adapter().dump_json(encode_value(card) | {VERSION_KEY: FORMAT_VERSION}, indent=1)


def decode_card(content: bytes) -> ModelCard:
    """Parse the content of `model.json`, in any format version up to the current one.

    Raises:
        UnavailableError: `newer_model`, if a later release wrote it.
        ValueError: If it does not match the schema.
    """
    stored_fields = _get_json_adapter().validate_json(content)
    version = stored_fields.pop(VERSION_KEY)
    if version > FORMAT_VERSION:
        raise UnavailableError("newer_model", f"the model is in format {version}. Upgrade cytoserve to load it.")
    for source_version in range(version, FORMAT_VERSION):
        MIGRATIONS[source_version](stored_fields)
    return _get_card_adapter().validate_python(_rename_keys(stored_fields, ModelCard))


def encode_value(value: Any) -> Any:
    """Convert any part of a card to JSON values with the stored keys."""
    if is_dataclass(value):
        return {key: encode_value(getattr(value, name)) for key, name in STORED_KEYS[type(value)].items()}
    return [encode_value(item) for item in value] if isinstance(value, list | tuple) else value


def _rename_keys(stored: Any, annotation: Any) -> Any:
    """Replace the stored keys with field names throughout `stored`, whose type is `annotation`."""
    if isinstance(annotation, TypeAliasType):
        return _rename_keys(stored, annotation.__value__)
    if not isinstance(stored, dict | list):
        return stored
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        members = [member for member in arguments if member is not NoneType]
        if len(members) > 1 and isinstance(stored, dict):
            members = [member for member in members if member.kind == stored["kind"]]
        return _rename_keys(stored, members[0])
    if origin is list:
        return [_rename_keys(item, arguments[0]) for item in stored]
    if origin is tuple:
        return [_rename_keys(item, argument) for item, argument in zip(stored, arguments, strict=True)]
    if annotation not in STORED_KEYS or not isinstance(stored, dict):
        return stored
    field_names, field_types = STORED_KEYS[annotation], _get_field_types(annotation)
    if mismatched_keys := stored.keys() ^ field_names.keys():
        raise ValueError(f"{annotation.__name__} has missing or unknown keys: {', '.join(sorted(mismatched_keys))}")
    return {name: _rename_keys(stored[key], field_types[name]) for key, name in field_names.items()}


_get_field_types = cache(get_type_hints)


@cache
def _get_json_adapter() -> pydantic.TypeAdapter[dict[str, Any]]:
    return pydantic.TypeAdapter(dict[str, Any])


@cache
def _get_card_adapter() -> pydantic.TypeAdapter[ModelCard]:
    return pydantic.TypeAdapter(ModelCard)
