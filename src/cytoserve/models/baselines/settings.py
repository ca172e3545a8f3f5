"""The settings of the baselines and of `auto`."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval, MinLen

from cytoserve.models.settings import DropoutRate, LayerWidth, PositiveInt

type InversePenalty = Annotated[float, Interval(ge=1e-9, le=1e9)]
type TreeCount = Annotated[int, Interval(ge=1, le=5000)]
type QuantileLevel = Annotated[float, Interval(ge=0, le=0.99999)]
type FilterWidths = Annotated[tuple[LayerWidth, ...], MinLen(1)]
type PositiveFraction = Annotated[float, Interval(ge=1e-5, le=1)]
type RegularisationStrength = Annotated[float, Interval(ge=0, le=1e3)]


@dataclass(frozen=True)
class LogisticSettings:
    """The settings of `means-lr`, and of every baseline with a logistic head."""

    freedom: InversePenalty = 0.1
    """The inverse of the penalty on the standardised features, as scikit-learn's C."""


@dataclass(frozen=True)
class ForestSettings:
    """The settings of `means-rf`."""

    trees: TreeCount = 300


@dataclass(frozen=True)
class QuantileSettings(LogisticSettings):
    """The settings of `quantiles-lr`."""

    levels: Annotated[tuple[QuantileLevel, ...], MinLen(1)] = (0.1, 0.5, 0.9, 0.99)


@dataclass(frozen=True)
class ProportionSettings(LogisticSettings):
    """The settings of `proportions-lasso`."""

    freedom: InversePenalty = 0.5
    clusters: Annotated[int, Interval(ge=2, le=1000)] = 20
    """The number of k-means clusters, used if the files have no cell types."""


@dataclass(frozen=True)
class SetSettings(LogisticSettings):
    """The settings of a set network. The defaults are those of `cellcnn`."""

    freedom: InversePenalty = 1.0
    filters: FilterWidths = (8,)
    """The widths of the layers that are applied to each cell."""
    top_share: PositiveFraction = 0.01
    """The fraction of cells with the highest responses that each filter averages."""
    dense: tuple[LayerWidth, ...] = ()
    """The widths of the layers after pooling."""
    cells: PositiveInt = 400
    """The number of cells drawn from each sample per step."""
    steps: PositiveInt = 150
    learning_rate: PositiveFraction = 0.02
    weight_decay: RegularisationStrength = 0.1
    l1_penalty: RegularisationStrength = 0.3
    """The penalty on the mean absolute weight of the first layer."""
    dropout: DropoutRate = 0.2
    shift: RegularisationStrength = 0.1
    """The standard deviation of a random offset per marker, sample and step. It stops filters fitting the staining."""


@dataclass(frozen=True)
class DeepCellCnnSettings(SetSettings):
    """The settings of `deep-cellcnn`."""

    filters: FilterWidths = (8, 8)
    top_share: PositiveFraction = 1.0
    dense: tuple[LayerWidth, ...] = (8,)
    dropout: DropoutRate = 0.0


@dataclass(frozen=True)
class DeepSetSettings(SetSettings):
    """The settings of `deep-set`."""

    filters: FilterWidths = (32, 32)
    top_share: PositiveFraction = 1.0
    dense: tuple[LayerWidth, ...] = (32, 16)
    cells: PositiveInt = 200
    learning_rate: PositiveFraction = 0.005


@dataclass(frozen=True)
class AutoSettings:
    """The settings of `auto`."""

    inner_folds: Annotated[int, Interval(ge=2, le=100)] = 5
    """The number of folds that estimate each classifier's weight."""
    trees: TreeCount = 50
