"""Infers from a sample's values how its gene expression was normalised, and converts between normalisations."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cytoserve.data.arrays import Floats, Integers
from cytoserve.data.channels import get_channel_index
from cytoserve.data.events import Events, Rows
from cytoserve.data.sample import Sample
from cytoserve.errors import InputError

MAX_LOGARITHMIC_VALUE = 20
"""An upper bound on arcsinh, logicle and log values."""
LOG_BASES = (math.e, 2.0, 10.0)
PROBE_CELL_COUNT = 64
PROBE_GENE_COUNT = 64
MIN_PROBE_CELLS = 5
MAX_TOTAL_SPREAD = 0.02
"""Rounding, and the removal of rare genes after normalisation, make the totals of cells differ slightly."""
TOTAL_TOLERANCE = 0.05
MAX_CENTRED_Z_SCORE = 0.01
MAX_UNIT_DEVIATION_ERROR = 1e-3
MIN_LEVEL_GENES = 10
MIN_LEVEL_TOLERANCE = math.log(2)
_CELL_METADATA_KEY = re.compile(
    r"(log1p)?(n(count|feature|gene|umi)|totalcounts|pctcounts|percent).*|.*(score|clusters?)|leiden.*|louvain.*"
    r"|x?(umap|tsne|pca?)\d+"
)
"""The name keys of the per-cell columns that scanpy and Seurat export beside the genes of a table."""


@dataclass(frozen=True)
class Normalisation:
    """The conversion of a cell's counts c to `log(1 + total * c / sum(c), log_base)`, or no log if that is None."""

    total: float
    log_base: float | None

    @classmethod
    def detect(cls, sample: Sample) -> Normalisation | None:
        """Return the normalisation whose inverse gives every cell of `sample` the same total, if there is one."""
        block = sample.read_block(sample.get_spaced_rows(PROBE_CELL_COUNT), find_gene_columns(sample))
        rows, _ = block.nonzero()
        values = np.asarray(block[block != 0] if isinstance(block, np.ndarray) else block.data[block.data != 0], float)
        if len(np.unique(rows)) < MIN_PROBE_CELLS or not np.isfinite(values).all() or values.min() < 0:
            return None
        bases = [None] if values.max() > MAX_LOGARITHMIC_VALUE else LOG_BASES
        candidates = []
        for base in bases:
            totals = np.bincount(rows, _invert_log(values, base))
            low, median, high = np.quantile(totals[totals > 0], [0.1, 0.5, 0.9])
            candidates.append(((high - low) / median, cls(float(f"{median:.5g}"), base)))
        dispersion, normalisation = min(candidates, key=lambda candidate: candidate[0])
        return normalisation if dispersion <= MAX_TOTAL_SPREAD else None

    def is_close(self, other: Normalisation) -> bool:
        """Return True if the bases are equal, and the totals differ by at most `TOTAL_TOLERANCE`."""
        return self.log_base == other.log_base and math.isclose(self.total, other.total, rel_tol=TOTAL_TOLERANCE)


@dataclass(frozen=True)
class RenormalisedEvents:
    """A view of `events`, which have the normalisation `source`, with the normalisation `target`."""

    events: Events
    source: Normalisation
    target: Normalisation

    def __len__(self) -> int:
        return len(self.events)

    def get_optimal_columns(self, required_columns: Sequence[int]) -> list[int]:
        return list(required_columns)

    def take(self, rows: Rows, columns: Sequence[int]) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            values = _invert_log(self.events.take(rows, columns), self.source.log_base)
            values = values * (self.target.total / self.source.total)
            return values if self.target.log_base is None else np.log1p(values) / math.log(self.target.log_base)


@dataclass(frozen=True)
class ExpressionLevels:
    """The accepted overall level of log-normalised values, which also applies if genes were removed afterwards.

    A gene's level is `log(mean(expm1(values)))`, and a sample's shift is the median over genes of its level minus the
    reference level. Another total or base shifts every gene, whereas disease shifts some.

    Attributes:
        markers: The indices in the panel of the genes that are checked.
        reference_levels: The median over the training samples of each gene's level.
        tolerance: The maximum absolute shift.
    """

    markers: list[int]
    reference_levels: list[float]
    tolerance: float

    @classmethod
    def fit(cls, samples: Sequence[Floats], markers: Sequence[int]) -> ExpressionLevels | None:
        """Fit the rows `markers` of `samples`, each [markers, cells]. Return None unless the values are logarithmic."""
        values = [sample_values[list(markers)] for sample_values in samples]
        if len(markers) < MIN_LEVEL_GENES or max(map(np.max, values)) > MAX_LOGARITHMIC_VALUE:
            return None
        levels = np.stack(list(map(_compute_levels, values)))
        reference_levels = np.median(levels, axis=0)
        shifts = np.abs(np.median(levels - reference_levels, axis=1))
        # Use the upper quartile, so that one mis-scaled training file is rejected instead of widening the range.
        tolerance = max(MIN_LEVEL_TOLERANCE, 3 * float(np.quantile(shifts, 0.75, method="lower")))
        return cls(list(markers), reference_levels.tolist(), tolerance)

    def check_values(self, values: Floats) -> None:
        """Raise `wrong_scale` if the shift of `values`, of shape [markers, cells], exceeds the tolerance."""
        if (cell_count := values.shape[1]) == 0:
            return
        shift = float(np.median(_compute_levels(values[self.markers]) - self.reference_levels))
        if abs(shift) > self.tolerance + 3 / cell_count:
            raise InputError(
                "wrong_scale",
                f"the expression, with its logarithm inverted, is about {math.exp(abs(shift)):,.1f} times "
                f"{'higher' if shift > 0 else 'lower'} than in the training files, so the sample was normalised to "
                "another total, over other genes or in another base. Normalise it as the training files were.",
            )


def find_gene_columns(sample: Sample) -> Integers:
    """Return the indices of the channels of `sample`, except a table's metadata such as `n_counts` and `UMAP_1`."""
    keys = [] if sample.is_feature_matrix else get_channel_index(sample.channels).keys
    columns = [index for index, key in enumerate(keys) if not _CELL_METADATA_KEY.fullmatch(key)]
    return np.array(columns) if columns else np.arange(len(sample.channels))


def is_gene_scaled(sample: Sample) -> bool:
    """Return True if the genes of `sample` were centred, or scaled to unit variance, as by scanpy's `scale`.

    The z-score of a centred gene's mean is 0 up to rounding. The lower quartile ignores genes that were then clipped.
    """
    columns = np.unique(np.linspace(0, len(sample.channels) - 1, PROBE_GENE_COUNT).astype(int))
    values = sample.events.take(slice(None), columns.tolist())
    deviations = values.std(axis=1, dtype=np.float64)
    is_variable = deviations > 0
    if is_variable.sum() >= MIN_LEVEL_GENES:
        for correction in (1, math.sqrt(len(sample) / (len(sample) - 1))):  # Without and with Bessel's correction.
            if np.median(np.abs(deviations[is_variable] * correction - 1)) < MAX_UNIT_DEVIATION_ERROR:
                return True
    means = values.mean(axis=1, dtype=np.float64)
    z_scores = np.abs(means[is_variable]) / deviations[is_variable] * math.sqrt(len(sample))
    return len(z_scores) > 0 and bool(np.quantile(z_scores, 0.25) < MAX_CENTRED_Z_SCORE)


def _invert_log(values: Floats, base: float | None) -> Floats:
    return values if base is None else np.expm1(values * math.log(base))


def _compute_levels(values: Floats) -> Floats:
    means = np.expm1(values.clip(0, MAX_LOGARITHMIC_VALUE)).mean(axis=1, dtype=np.float64)
    levels: Floats = np.log(np.maximum(means, 1e-6))
    return levels
