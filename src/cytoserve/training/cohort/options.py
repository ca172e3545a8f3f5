"""The user's options for loading a cohort and for training on it."""

from dataclasses import dataclass, field
from typing import Literal

from cytoserve.data.manifest.reading import ManifestOptions
from cytoserve.data.sample import Spillover
from cytoserve.preprocessing.gates import Gate
from cytoserve.preprocessing.transforms import Transform


@dataclass(frozen=True, kw_only=True)
class CohortOptions(ManifestOptions):
    """The options for loading a cohort. A value of None is inferred from the data.

    Attributes:
        covariates: The manifest columns to use as model inputs.
        positive: The label of the positive class.
        markers: The markers to use.
        transform: The transform of every marker except scatter.
        marker_transforms: Transforms of individual markers, which override `transform`.
        compensation: `file` for each file's matrix, `none`, or one matrix for all files.
        burden_tube: The tube that measures the burden. It defaults to the first.
        clean: The clean-up steps: any of `time`, `margins` and `doublets`.
        gates: The gates that an event must pass to be counted.
        cell_type: The column of cell types.
        matrix: The matrix of an h5ad file, such as a layer or an embedding.
        genes: The number of variable genes to keep, or 0 if the features are not genes.
    """

    covariates: list[str] = field(default_factory=list)
    positive: str | None = None
    markers: list[str] | None = None
    transform: Transform | None = None
    marker_transforms: dict[str, Transform] = field(default_factory=dict)
    compensation: Literal["file", "none"] | Spillover = "file"
    burden_tube: str | None = None
    clean: list[str] = field(default_factory=list)
    gates: list[Gate] = field(default_factory=list)
    cell_type: str | None = None
    matrix: str | None = None
    genes: int | None = None


@dataclass(frozen=True)
class TrainingOptions:
    """The options for training and cross-validation.

    Attributes:
        folds: The number of cross-validation folds, or 0 for no cross-validation.
        repeats: The number of repetitions of the cross-validation.
        seed: The seed of all random draws.
        max_cells: The maximum number of cells per sample in a fit. Held-out samples are scored in full.
        jobs: The number of concurrent fits. It defaults to one per core.
        trials: The number of hyperparameter tuning trials.
        by_batch: Whether each fold holds out entire batches.
    """

    folds: int = 5
    repeats: int = 1
    seed: int = 0
    max_cells: int = 20_000
    jobs: int | None = None
    trials: int = 0
    by_batch: bool = False
