"""The result of a prediction, which is the same from Python, the command line, MLflow and HTTP."""

from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from cytoserve.data.arrays import Floats
from cytoserve.postprocessing.burden.estimation import Burden
from cytoserve.postprocessing.quality.checks import Flag


@dataclass(frozen=True)
class ModelIdentity:
    """The model that made a prediction. `name` and `version` are None for an unregistered model."""

    name: str | None
    version: int | None
    variant: str


@dataclass(frozen=True)
class Prediction:
    """A case's label and class probabilities.

    Attributes:
        label: The most probable class, or `indeterminate` for a negative with a quality flag.
        probabilities: By class name.
        calibrated: False if the model was not cross-validated.
        interval: Each class's 95% posterior interval, or None for a model without a posterior.
    """

    label: str
    probabilities: dict[str, float]
    calibrated: bool
    interval: dict[str, list[float]] | None = None


@dataclass(frozen=True)
class Detail:
    """A table that only some families provide, such as the abundance of each phenotype."""

    name: str
    tube: str | None
    values: dict[str, float]


class SampleRecord(TypedDict):
    """The part of a result that concerns one sample."""

    tube: str | None
    visit: str | None
    sha256: str | None
    events: int
    scored: int
    cleanup: dict[str, int]
    burden: Burden | None
    diagnostic_sha256: NotRequired[str | None]
    cell_scores: NotRequired[list[float | None] | None]
    cell_variances: NotRequired[list[float | None] | None]


class QualityRecord(TypedDict):
    """The quality flags of a case, and whether there are any."""

    flags: list[Flag]
    review: bool


class ResultRecord(TypedDict):
    """The prediction for one case."""

    case: str | None
    model: ModelIdentity
    prediction: Prediction
    burden: Burden | None
    marker_importances: dict[str, float]
    samples: list[SampleRecord]
    missing_visits: list[str]
    details: list[Detail]
    quality: QualityRecord


@dataclass(frozen=True)
class SampleResult:
    """The part of a result that concerns one sample.

    Attributes:
        tube: The model's name for the sample's tube.
        visit: The sample's visit, if it has one.
        sha256: The hash of the file, if it was requested.
        events: The number of events in the file.
        scored: The number of events that passed clean-up.
        cleanup: The number of events left after each clean-up step.
        burden: This tube's burden, or None for a model without one.
        shifts: Each marker's mean, in training standard deviations from the training mean.
        novel_fraction: The fraction of cells that are unlike any seen in training.
        cell_scores: [events] in file order, NaN where an event was not scored. They are the patient's own
            classifier's if `burden.reference` is `diagnostic`.
        source: The sample's path, or its name in messages.
        cell_variances: [events], if they were requested.
        diagnostic_sha256: The hash of this tube's diagnostic sample, if one was used.
        diagnostic_phenotype: [panel markers, cells] compensated intensities of some of its leukaemic cells.
    """

    tube: str | None
    visit: str | None
    sha256: str | None
    events: int
    scored: int
    cleanup: dict[str, int]
    burden: Burden | None
    shifts: dict[str, float]
    novel_fraction: float
    cell_scores: Floats = field(repr=False, compare=False)
    source: str = field(repr=False, compare=False)
    cell_variances: Floats | None = field(default=None, repr=False, compare=False)
    diagnostic_sha256: str | None = None
    diagnostic_phenotype: Floats | None = field(default=None, repr=False, compare=False)

    def get_cell_columns(self) -> dict[str, pa.Array]:
        """Return the Arrow columns `score` and, if it was requested, `variance`, with null in place of NaN."""
        columns = {"score": self.cell_scores, "variance": self.cell_variances}
        return {name: pa.array(values, from_pandas=True) for name, values in columns.items() if values is not None}

    def _to_record(self, cells: bool) -> SampleRecord:
        record = SampleRecord(
            tube=self.tube,
            visit=self.visit,
            sha256=self.sha256,
            events=self.events,
            scored=self.scored,
            cleanup=self.cleanup,
            burden=self.burden,
        )
        if self.diagnostic_sha256 is not None:
            record["diagnostic_sha256"] = self.diagnostic_sha256
        if cells:
            columns = self.get_cell_columns()
            record["cell_scores"] = columns["score"].to_pylist()
            if "variance" in columns:
                record["cell_variances"] = columns["variance"].to_pylist()
        return record


@dataclass(frozen=True)
class Result:
    """The prediction for one case.

    Attributes:
        case: The caller's id for the case.
        model: The model's `name`, `version` and `variant`.
        prediction: The label and the class probabilities.
        burden: The case's burden, or None for a model without one.
        marker_importances: The fall in the predicted class's log odds when a marker is masked, largest first.
        samples: One for each sample, in the order of the model's tubes and visits.
        flags: The reasons to review the result.
        details: Tables that only some families provide.
        missing_visits: The model's visits that the case lacks.
    """

    case: str | None
    model: ModelIdentity
    prediction: Prediction
    burden: Burden | None
    marker_importances: dict[str, float]
    samples: list[SampleResult]
    flags: list[Flag]
    details: list[Detail]
    missing_visits: list[str] = field(default_factory=list)

    @property
    def review(self) -> bool:
        """Whether there is any quality flag."""
        return bool(self.flags)

    @property
    def cell_scores(self) -> Floats:
        """The cell scores of all `samples`, concatenated, with NaN where an event was not scored."""
        scores = [sample.cell_scores for sample in self.samples]
        return scores[0] if len(scores) == 1 else np.concatenate(scores)

    @property
    def cell_variances(self) -> Floats | None:
        """The variances of `cell_scores`, or None if they were not requested."""
        variances = [sample.cell_variances for sample in self.samples if sample.cell_variances is not None]
        return np.concatenate(variances) if variances else None

    def to_dict(self, cells: bool = False) -> dict[str, Any]:
        """Return the result as JSON values, as the service does. `cells` includes each sample's cell scores."""
        record = ResultRecord(
            case=self.case,
            model=self.model,
            prediction=self.prediction,
            burden=self.burden,
            marker_importances=self.marker_importances,
            samples=[sample._to_record(cells) for sample in self.samples],
            missing_visits=self.missing_visits,
            details=self.details,
            quality=QualityRecord(flags=self.flags, review=self.review),
        )
        return {key: _convert_dataclasses(value) for key, value in record.items()}


def _convert_dataclasses(value: Any) -> Any:
    """Replace nested dataclasses with dictionaries. Lists of numbers are not traversed, since they can be very long."""
    if isinstance(value, dict):
        return {key: _convert_dataclasses(item) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], float | None):
        return [_convert_dataclasses(item) for item in value]
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
