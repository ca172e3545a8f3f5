"""The settings of the attention variants. `models/mil/README.md` lists the defaults that differ from the paper."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval, MinLen

from cytoserve.models.settings import BoundedCount, DropoutRate, LayerWidth, LearningRate, PositiveInt


@dataclass(frozen=True)
class MilSettings:
    """The settings of all four attention variants."""

    hidden: Annotated[tuple[LayerWidth, ...], MinLen(1)] = (32,)
    """The widths of the encoder's layers."""
    clusters: Annotated[int, Interval(ge=2, le=200)] = 12
    """The number of k-means clusters, used if the files have no cell types."""
    steps: PositiveInt = 200
    learning_rate: LearningRate = 0.005
    weight_decay: Annotated[float, Interval(ge=0, le=10**7)] = 0.1
    batch_cells: BoundedCount = 2048
    """The number of cells per step, divided equally among samples and types. 0 uses all cells, as the paper does."""
    type_dropout: DropoutRate = 0.3
    """The probability of dropping a sample's type in a step. It stops attention collapsing onto an arbitrary type."""
    equal_cells: bool = True
    """Whether to match the classes' sample sizes, so that size cannot leak the label. The paper does not."""
    permutations_per_type: BoundedCount = 25
    """Below 20, a single type cannot be significant after FDR adjustment. 0 disables the permutation test."""
    permutation_steps: PositiveInt = 40
    """The number of steps in each refit of the permutation test."""
