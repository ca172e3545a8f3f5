"""The preprocessing that is specific to gene expression: matrix selection and count normalisation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from cytoserve.data.arrays import Floats, Integers
from cytoserve.data.channel_names import make_name_key
from cytoserve.data.channels import ChannelIndex, get_channel_index
from cytoserve.data.events import RowScaledEvents
from cytoserve.data.sample import Sample
from cytoserve.errors import InputError
from cytoserve.preprocessing.expression_scale import (
    ExpressionLevels,
    Normalisation,
    RenormalisedEvents,
    find_gene_columns,
    is_gene_scaled,
)

COUNTS_PER_CELL = 10_000
MAX_MISSING_COUNT_FRACTION = 0.05
BLOCK_VALUE_COUNT = 1 << 23
PROBE_CELL_COUNT = 256
UNSCALED_MATRICES = ("layers/counts", "raw/X")
"""Where scanpy and Seurat workflows keep the earlier values of `X`."""
MAX_EMPTY_DROPLET_COUNTS = 50
MIN_CELL_TO_DROPLET_RATIO = 30
REFERENCE_CELL_RANK = 10


@dataclass(frozen=True)
class Expression:
    """The matrix that a model reads, and its normalisation.

    Attributes:
        matrix: `X`, `raw/X`, `layers/NAME` or `obsm/NAME`.
        sample_column: The `obs` column of sample ids in the training cohort.
        counts: Whether the training values were raw counts, or None if they were not gene expression.
        count_fractions: The genes in a cell's total count, each with its fraction of all training counts.
        signed: Whether the training values included negative ones, or None if that is unknown or was mixed.
        normalisation: The total and the base of normalised training values, if their cells' totals showed them.
        levels: The accepted overall level of log-normalised values.
    """

    matrix: str = "X"
    sample_column: str | None = None
    counts: bool | None = None
    count_fractions: dict[str, float] = field(default_factory=dict)
    signed: bool | None = None
    normalisation: Normalisation | None = None
    levels: ExpressionLevels | None = None

    @property
    def is_embedding(self) -> bool:
        return self.matrix.startswith("obsm/")

    def select_matrix(self, sample: Sample) -> Sample:
        """Return `sample` with the values of `matrix`.

        If that is `X`, and its values are of another kind than in training, one of `UNSCALED_MATRICES` can replace it.

        Raises:
            InputError: `wrong_scale` if no matrix has the training files' kind of values: raw counts, normalised
                values or signed values.
        """
        selected_sample = sample.select_matrix(self.matrix)
        if self.counts is None or (mismatch := self._describe_mismatch(selected_sample)) is None:
            return selected_sample
        for name in UNSCALED_MATRICES if self.matrix == "X" else ():
            if name in sample.list_matrices() and not self._describe_mismatch(
                alternative := sample.select_matrix(name)
            ):
                return alternative
        raise InputError("wrong_scale", mismatch)

    def _describe_mismatch(self, sample: Sample) -> str | None:
        is_integral, is_signed = _classify_values(sample)
        expected = "raw counts" if self.counts else "normalised values"
        # Equal totals rule out scaling, and are faster to compute than the variances over all cells.
        may_be_scaled = is_signed or (not is_integral and Normalisation.detect(sample) is None)
        if may_be_scaled and is_gene_scaled(sample):
            return (
                f"the sample has gene-scaled values in {self.matrix}. Scaling each gene on one sample removes its "
                f"differences from other samples. Provide {expected} "
                "from before scaling, in X or in raw."
            )
        if (has_counts := is_integral and not is_signed) != self.counts:
            return (
                f"the sample has {'raw counts' if has_counts else 'normalised values'} in {self.matrix}, but the "
                f"training files had {expected}. Provide {expected}."
            )
        if self.signed is not None and is_signed != self.signed:
            return (
                f"the sample has {'' if is_signed else 'no '}negative values in {self.matrix}, unlike the training "
                "files, so only one of them was scaled gene by gene. Process it as the training files were."
            )
        return None

    def normalise_counts(self, sample: Sample) -> Sample:
        """Scale raw counts to `COUNTS_PER_CELL` per cell. A cell with no counts becomes NaN, and is excluded later.

        Values that are normalised already are converted to `normalisation`, if their cells' totals show another.

        Raises:
            InputError: `missing_markers` if the genes that `sample` lacks had over `MAX_MISSING_COUNT_FRACTION` of
                the training counts, or `unfiltered_droplets`.
        """
        if not self.counts:
            source = self.normalisation and Normalisation.detect(sample)
            if self.normalisation is None or source is None or source.is_close(self.normalisation):
                return sample
            return replace(sample, events=RenormalisedEvents(sample.events, source, self.normalisation))
        columns, missing_fraction = self._find_count_columns(get_channel_index(sample.channels))
        if missing_fraction > MAX_MISSING_COUNT_FRACTION:
            raise InputError(
                "missing_markers",
                f"the sample lacks genes that had {missing_fraction:.0%} of the training counts, so it cannot be "
                "normalised in the same way. Provide all genes, with the names used in the training files.",
            )
        blocks = iterate_row_blocks(sample, np.arange(len(sample)), columns)
        totals = np.concatenate([block.sum(axis=1, dtype=np.float64) for block in blocks])
        _check_droplets(totals)
        with np.errstate(divide="ignore"):
            factors = (COUNTS_PER_CELL / totals).astype(np.float32)
        return replace(sample, events=RowScaledEvents(sample.events, factors))

    @cached_property
    def _find_count_columns(self) -> Callable[[ChannelIndex], tuple[list[int], float]]:
        """`_match_count_genes` for this model's genes, cached for the last channel index."""
        fractions = {make_name_key(gene): fraction for gene, fraction in self.count_fractions.items()}
        return lru_cache(maxsize=1)(partial(_match_count_genes, fractions))

    def __getstate__(self) -> dict[str, Any]:
        """Return only the fields, because the cache cannot be pickled."""
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}


def _match_count_genes(fractions: dict[str, float], index: ChannelIndex) -> tuple[list[int], float]:
    """Return the columns of the genes in `fractions`, and the fraction of training counts in the missing genes."""
    matches = index.match_keys(fractions)
    return list(matches), 1 - sum(fractions[key] for key in set(matches.values())) / sum(fractions.values())


def _check_droplets(totals: Floats) -> None:
    """Raise `unfiltered_droplets` if most barcodes have few counts, both absolutely and compared with the cells."""
    if len(totals) <= 2 * REFERENCE_CELL_RANK or (median := float(np.median(totals))) > MAX_EMPTY_DROPLET_COUNTS:
        return
    cell_total = np.partition(totals, -REFERENCE_CELL_RANK)[-REFERENCE_CELL_RANK]
    if cell_total > MIN_CELL_TO_DROPLET_RATIO * max(median, 1):
        raise InputError(
            "unfiltered_droplets",
            f"half of the {len(totals):,} barcodes have at most {median:.0f} counts, while the largest have over "
            f"{cell_total:,.0f}, so the matrix is unfiltered and mostly empty droplets. Provide the called cells only, "
            "as in Cell Ranger's filtered_feature_bc_matrix.",
        )


def fit_normalisation(expression: Expression, samples: Sequence[Sample]) -> Expression:
    """Return `expression` with the `signed` and `normalisation` of `samples`, which are on its matrix."""
    if expression.counts is not False:
        return expression
    signs = {_classify_values(sample)[1] for sample in samples}
    normalisations = [normalisation for sample in samples if (normalisation := Normalisation.detect(sample))]
    normalisations.sort(key=lambda normalisation: (normalisation.log_base or 0, normalisation.total))
    return replace(
        expression,
        signed=signs.pop() if len(signs) == 1 else None,
        normalisation=normalisations[len(normalisations) // 2] if 2 * len(normalisations) > len(samples) else None,
    )


def iterate_row_blocks(sample: Sample, rows: Integers, columns: Sequence[int] | Integers) -> Iterator[Any]:
    """Yield the values at `rows` in blocks of shape [block rows, columns], sparse if the sample is sparse."""
    block_length = max(1, BLOCK_VALUE_COUNT // len(sample.channels))
    column_indices = np.asarray(columns)
    for start in range(0, len(rows), block_length):
        yield sample.read_block(rows[start : start + block_length], column_indices)


def has_raw_counts(sample: Sample) -> bool:
    """Return True if `PROBE_CELL_COUNT` evenly spaced cells have no negative or fractional value."""
    return _classify_values(sample) == (True, False)


def _classify_values(sample: Sample) -> tuple[bool, bool]:
    """Return whether the values of `PROBE_CELL_COUNT` evenly spaced cells are all integers, and any is negative."""
    is_integral, is_signed = True, False
    for block in iterate_row_blocks(sample, sample.get_spaced_rows(PROBE_CELL_COUNT), find_gene_columns(sample)):
        values = block if isinstance(block, np.ndarray) else block.data
        is_integral = is_integral and not (values > np.floor(values)).any()
        is_signed = is_signed or bool((values < 0).any())
    return is_integral, is_signed
