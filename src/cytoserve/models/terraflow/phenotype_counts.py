"""The detectable phenotypes of a cohort, and their abundance in each sample."""

from collections.abc import Iterable, Iterator

import numpy as np

from cytoserve.data.arrays import Floats, Integers
from cytoserve.models.terraflow.lattice import Lattice
from cytoserve.models.terraflow.settings import SearchSettings

BLOCK_VALUES = 1 << 19


class PhenotypeCounts:
    """Stores the sums of the all-positive phenotypes only. The others, 31 in 32 at depth 5, are derived on demand.

    Args:
        lattice: The phenotypes of the panel.
        samples: The marker positivity of each sample, [markers, cells], from 0 to 1.
        sizes: [samples] of cell counts.
        root_transform: Whether the abundance of a phenotype of K markers is the K-th root of its fraction.
        settings: Supplies the detection limit and `parent_share`.

    Attributes:
        detection_limit: The minimum mean cell count per sample of a searched phenotype.
        phenotypes: The ascending indices of the phenotypes that are detectable and differ from all their parents.
    """

    def __init__(
        self, lattice: Lattice, samples: Iterable[Floats], sizes: Floats, root_transform: bool, settings: SearchSettings
    ) -> None:
        self.lattice = lattice
        self.sample_count = len(sizes)
        self.median_size = float(np.median(sizes))
        self._sizes = sizes.astype(np.float32)
        self._root_transform = root_transform
        self._sums = np.empty((len(lattice.marker_sets), len(sizes)), np.float32)
        for index, positivity in enumerate(samples):
            self._sums[:, index] = lattice.sum_products(positivity)
        self.detection_limit = min(settings.detection_cells, settings.detection_share * self.median_size)
        self.phenotypes = self._filter_phenotypes(settings.parent_share)

    def compute_fractions(self, phenotypes: Integers) -> Floats:
        """Return the mean membership of each sample's cells, [phenotypes, samples]."""
        sets, set_indices = np.unique(phenotypes >> self.lattice.depth, return_inverse=True)
        sums = self.lattice.compute_signed_sums(self._sums, sets)[phenotypes % self.lattice.pattern_count, set_indices]
        fractions: Floats = np.maximum(sums, 0, out=sums) / self._sizes
        return fractions

    def compute_abundances(self, phenotypes: Integers) -> Floats:
        """Return the fractions, [phenotypes, samples], after the root transform if it is enabled."""
        fractions = self.compute_fractions(phenotypes)
        if not self._root_transform:
            return fractions
        return fractions ** (1 / self.lattice.get_lengths(phenotypes)[:, None]).astype(np.float32)

    def iterate_blocks(self) -> Iterator[tuple[Integers, Floats]]:
        """Yield consecutive blocks of `phenotypes`, each with its abundances. No marker set spans two blocks."""
        pattern_count = self.lattice.pattern_count
        block_size = max(1, BLOCK_VALUES // (pattern_count * self.sample_count)) * pattern_count
        block_starts = np.arange(block_size, self.lattice.size, block_size, dtype=np.int32)
        for block in np.split(self.phenotypes, np.searchsorted(self.phenotypes, block_starts)):
            if len(block):
                yield block, self.compute_abundances(block)

    def _filter_phenotypes(self, max_parent_fraction: float) -> Integers:
        lattice = self.lattice
        totals = self._sums.sum(axis=1, keepdims=True, dtype=np.float64)
        cell_counts = np.empty(lattice.size, np.float32)
        sets_per_block = BLOCK_VALUES // lattice.pattern_count
        retained_phenotypes = []
        # Sets are ordered by length, so a phenotype's parents are counted in the same block or an earlier one.
        for first_set in range(0, len(totals), sets_per_block):
            sets = np.arange(first_set, min(first_set + sets_per_block, len(totals)))
            block_counts = lattice.compute_signed_sums(totals, sets)[..., 0].T.ravel()
            start = first_set * lattice.pattern_count
            cell_counts[start : start + len(block_counts)] = block_counts
            is_detected = block_counts >= self.detection_limit * self.sample_count
            detected_phenotypes = (start + np.flatnonzero(is_detected)).astype(np.int32)
            parents = lattice.get_parents(detected_phenotypes)
            differs_from_parent = cell_counts[detected_phenotypes] <= max_parent_fraction * cell_counts[parents]
            is_distinct = (differs_from_parent | (parents == detected_phenotypes)).all(axis=0)
            retained_phenotypes.append(detected_phenotypes[is_distinct & (detected_phenotypes > 0)])
        return np.concatenate(retained_phenotypes)
