"""The metadata of a trained model. `registry.schema` defines its stored form."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cytoserve.models.attribution import Attribution
from cytoserve.models.pooling import Pool
from cytoserve.postprocessing.burden.limits import BurdenLimits
from cytoserve.postprocessing.calibration.parameters import Calibration
from cytoserve.postprocessing.quality.reference import DriftReference, NoveltyReference
from cytoserve.postprocessing.surrogate_gates.gates import Gating
from cytoserve.preprocessing.covariates import Covariate
from cytoserve.preprocessing.panel import Panel

# The names of the functions that a network with a posterior provides.
DRAWS = "draws"
VARIANCE = "variance"


@dataclass(frozen=True)
class Shape:
    """The dimensions that a network is built for.

    Attributes:
        markers: The number of markers or genes.
        classes: The number of classes.
        visits: The number of visits in a case.
        covariates: The number of encoded covariate columns.
        cell_types: The number of cell types. If it is not 0, a cell's type index follows its markers in the input.
    """

    markers: int
    classes: int
    visits: int = 1
    covariates: int = 0
    cell_types: int = 0

    @property
    def inputs(self) -> int:
        """The number of rows in the network's input."""
        return self.markers + bool(self.cell_types)


@dataclass(frozen=True, kw_only=True)
class TubeSpec:
    """What is needed to score one tube's samples. It is complete as soon as the tube's network is fitted.

    Attributes:
        name: The manifest's name for the tube, or None if the cohort has one unnamed tube.
        panel: The markers and their preprocessing.
        shape: The network's dimensions.
        pool: Reduces the network's cell outputs to the input of its head.
        attribution: How the logit is split among the cells, if the family can do so exactly.
        explained_markers: The panel indices that importances and quality flags cover: all of a cytometry panel, or
            the most influential of many genes.
        drift_reference: The distribution of the training cells.
        detail_names: The entry names of each of the head's additional tables.
        uncertainty_functions: The names of the network's additional cell functions, `DRAWS` and `VARIANCE`.
    """

    name: str | None
    panel: Panel
    shape: Shape
    pool: Pool
    attribution: Attribution | None
    explained_markers: list[int]
    drift_reference: NoveltyReference
    detail_names: dict[str, list[str]]
    uncertainty_functions: list[str]

    @property
    def explained_names(self) -> list[str]:
        return [self.panel.markers[index].name for index in self.explained_markers]


@dataclass(frozen=True, kw_only=True)
class Tube(TubeSpec):
    """A `TubeSpec` with what was measured by scoring the cohort.

    Attributes:
        drift_reference: The distribution of the training cells, with each class's expected ranges.
        limits: The burden's error model, if the model was cross-validated on burdens.
        gating: The surrogate gates.
        findings: The family's explanation of the model, as JSON.
        importances: By marker name, if the family defines a measure.
    """

    drift_reference: DriftReference
    limits: BurdenLimits | None
    gating: Gating
    findings: dict[str, Any]
    importances: dict[str, float]

    @property
    def is_exploratory(self) -> bool:
        """Whether the family found nothing significant, and predicts from its best non-significant features."""
        return bool(self.findings.get("facts", {}).get("exploratory"))


@dataclass(frozen=True)
class TrainingRecord:
    """The provenance of a model.

    Attributes:
        fingerprint: A hash that changes with any file, label, burden, covariate or grouping of the cohort.
        sample_hashes: A hash of each training sample's events, by which validation rejects training files.
        subjects: The number of subjects.
        cases: The number of cases.
        seed: The seed of the folds and fits.
        metrics: The cross-validated metrics. It is empty if the model was not cross-validated.
    """

    fingerprint: str
    sample_hashes: list[str]
    subjects: int
    cases: int
    seed: int
    metrics: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What is needed to compute a case's uncalibrated logits. The model of a fold has no more than this.

    Attributes:
        variant: The name of the variant.
        settings: The variant's settings.
        classes: The class names. With two classes, the positive one is last.
        tubes: One for each tube of a case.
        visits: The visit names in order. It is empty unless the model is longitudinal.
        covariates: The covariates and their encoding.
        burden_tube: The index of the tube whose burden is reported, or None for a model without a burden.
    """

    variant: str
    settings: dict[str, Any]
    classes: list[str]
    tubes: Sequence[TubeSpec]
    visits: list[str]
    covariates: list[Covariate]
    burden_tube: int | None

    def has_uncertainty(self, function_name: str) -> bool:
        """Return whether every tube's network provides `function_name`, which is `DRAWS` or `VARIANCE`."""
        return all(function_name in tube.uncertainty_functions for tube in self.tubes)


@dataclass(frozen=True, kw_only=True)
class ModelCard(ModelSpec):
    """All of a trained model's metadata.

    Attributes:
        calibration: Converts the tubes' logits to probabilities.
        importances: The cohort's marker importances, largest first.
        training: The model's provenance.
    """

    tubes: list[Tube]
    calibration: Calibration
    importances: dict[str, float]
    training: TrainingRecord

    @property
    def importance_measure(self) -> str:
        """A description of `importances`, for reports."""
        if any(tube.importances for tube in self.tubes):
            return "The family's own measure, in the tube where it is largest."
        return "The mean absolute change in a training case's log odds when the marker is set to its mean."


@dataclass(frozen=True)
class Weights:
    """One tube's network, serialised for each backend, and its `HealthyCells` if it has limits."""

    safetensors: bytes
    cells_onnx: bytes
    head_onnx: bytes
    uncertainty_onnx: dict[str, bytes] = field(default_factory=dict)
    healthy_cells: bytes | None = None


@dataclass(frozen=True)
class TrainedModel:
    """A model's card, and the weights of each of its tubes."""

    card: ModelCard
    weights: list[Weights]
