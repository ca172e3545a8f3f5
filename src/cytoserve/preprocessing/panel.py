"""The panel: a model's input schema and preprocessing parameters, fitted in training and stored with the model."""

from dataclasses import dataclass, field

from cytoserve.data.channels import Marker
from cytoserve.preprocessing.compensation import Compensation
from cytoserve.preprocessing.expression import Expression
from cytoserve.preprocessing.filters import Cleanup
from cytoserve.preprocessing.scale import ScaleRange
from cytoserve.preprocessing.transforms import Transform


@dataclass(frozen=True)
class Panel:
    """The markers of one tube, and the conversion of a sample to standardised model inputs.

    The input for marker i is `(transforms[i](compensated value) - means[i]) / deviations[i]`.

    Attributes:
        markers: The model's inputs, in order.
        compensation: The compensation policy.
        transforms: The transform of each marker.
        means: The training mean of each marker, after its transform.
        deviations: The training standard deviation of each marker, after its transform.
        scale: The accepted range of a sample's overall intensity.
        hash_markers: The indices of the markers that best distinguish cells, from which each cell's hash is computed.
        cleanup: The event filters.
        expression: The matrix and the count normalisation.
        cell_type_column: The column of cell types, for a model that uses them.
        cell_types: The cell types in the training samples.
    """

    markers: list[Marker]
    compensation: Compensation
    transforms: list[Transform]
    means: list[float]
    deviations: list[float]
    scale: ScaleRange
    hash_markers: list[int]
    cleanup: Cleanup = field(default_factory=Cleanup)
    expression: Expression = field(default_factory=Expression)
    cell_type_column: str | None = None
    cell_types: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [marker.name for marker in self.markers]
