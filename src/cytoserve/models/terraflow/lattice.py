"""An integer encoding of every phenotype of a panel, so that the phenotype graph is traversed by index arithmetic.

A phenotype's index is `marker set << depth | signs`, where bit j of `signs` makes the set's j-th marker negative.
A set of fewer than `depth` markers is padded with a marker for which every cell is positive. Index 0 therefore
selects all cells, and an index that makes the padding negative selects none.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from math import comb

import numpy as np

from cytoserve.data.arrays import Floats, Integers
from cytoserve.errors import LimitError, format_option

MAX_PHENOTYPES = 25_000_000
MAX_MARKERS = 256
BLOCK_CELLS = 2048


def count_phenotypes(marker_count: int, depth: int) -> int:
    """Return the number of phenotypes of 1 to `depth` markers, Σ_k C(marker_count, k) 2^k."""
    return sum(comb(marker_count, length) << length for length in range(1, depth + 1))


class Lattice:
    """All phenotypes of up to `depth` of `marker_count` markers.

    Attributes:
        depth: The maximum number of markers in a phenotype, at most `marker_count`.
        padding_marker: The marker index that pads a short set.
        pattern_count: The number of sign patterns per set, 2^depth.
        marker_sets: [sets, depth] of marker indices, ascending within a set. Sets are ordered by length.
        size: The number of phenotype indices.

    Raises:
        LimitError: There are more than `MAX_MARKERS` markers or `MAX_PHENOTYPES` phenotypes.
    """

    def __init__(self, marker_count: int, depth: int) -> None:
        _check_size(marker_count, depth)
        self.marker_count = self.padding_marker = marker_count
        self.depth = depth = min(depth, marker_count)
        self.pattern_count = 1 << depth
        # A set is a prefix, a pivot marker and a suffix. Both lists are indexed by length, and ordered so that the
        # prefixes below any pivot come first, and the suffixes above it come last.
        self._suffixes = [
            np.array(list(combinations(range(marker_count), length)), int) for length in range(depth // 2 + 1)
        ]
        self._prefixes = [marker_count - 1 - sets[::-1, ::-1] for sets in self._suffixes[: (depth + 1) // 2]]

        blocks = [np.full((1, depth), self.padding_marker, np.int16)]
        for prefix_length, pivot, suffix_length in self._iterate_pivots():
            prefixes = self._prefixes[prefix_length][: comb(pivot, prefix_length)]
            suffixes = self._suffixes[suffix_length][self._get_suffix_slice(pivot, suffix_length)]
            block = np.full((len(prefixes), len(suffixes), depth), self.padding_marker, np.int16)
            block[..., :prefix_length] = prefixes[:, None]
            block[..., prefix_length] = pivot
            block[..., prefix_length + 1 : prefix_length + 1 + suffix_length] = suffixes
            blocks.append(block.reshape(-1, depth))
        self.marker_sets = np.concatenate(blocks)
        self.size = len(self.marker_sets) << depth

        # [depth, sets]: the index of each set without the marker at each position.
        sets_by_rank = np.argsort(self._rank_sets(self.marker_sets)).astype(np.int32)
        self._parent_sets = np.stack(
            [sets_by_rank[self._rank_sets(np.delete(self.marker_sets, position, 1))] for position in range(depth)]
        )

    def sum_products(self, positivity: Floats) -> Floats:
        """Map t, [markers, cells], to Σ_cells Π_{m in set} t_m for every marker set, [sets].

        The sums of all sets with the same pivot and length are one matrix product of prefixes and suffixes.
        """
        sums = np.zeros(len(self.marker_sets))
        sums[0] = positivity.shape[1]
        for start in range(0, positivity.shape[1], BLOCK_CELLS):
            cells = positivity[:, start : start + BLOCK_CELLS]
            prefix_products = [cells[sets.T].prod(axis=0) for sets in self._prefixes]
            suffix_products = [cells[sets.T].prod(axis=0) for sets in self._suffixes]
            offset = 1
            for prefix_length, pivot, suffix_length in self._iterate_pivots():
                prefixes = prefix_products[prefix_length][: comb(pivot, prefix_length)]
                suffixes = suffix_products[suffix_length][self._get_suffix_slice(pivot, suffix_length)]
                if len(prefixes) < len(suffixes):
                    block = (prefixes * cells[pivot]) @ suffixes.T
                else:
                    block = prefixes @ (suffixes * cells[pivot]).T
                sums[offset : offset + block.size] += block.ravel()
                offset += block.size
        return sums

    def compute_signed_sums(self, sums: Floats, sets: Integers) -> Floats:
        """Derive the sums of every sign pattern from those of all-positive phenotypes, by inclusion-exclusion.

        Args:
            sums: [all sets, samples], from `sum_products`.
            sets: The indices of the marker sets to expand.

        Returns:
            [sign patterns, len(sets), samples].
        """
        subsets = sets[None]
        coefficients = np.ones((1, 1), sums.dtype)
        for position in reversed(range(self.depth)):
            subsets = np.stack([subsets, self._parent_sets[position, subsets]], axis=1).reshape(-1, len(sets))
            coefficients = np.kron(coefficients, np.array([[1, 0], [-1, 1]], sums.dtype))
        signed_sums = coefficients @ np.take(sums, subsets, axis=0).reshape(self.pattern_count, -1)
        return signed_sums.reshape(self.pattern_count, len(sets), -1)

    def get_parents(self, phenotypes: Integers) -> Integers:
        """Return [depth, phenotypes]: each phenotype without its j-th marker, or unchanged where that is padding."""
        sets, signs = np.divmod(phenotypes, self.pattern_count)
        positions = np.arange(self.depth, dtype=signs.dtype)[:, None]
        lower_bits = signs & ((1 << positions) - 1)
        upper_bits = (signs >> (positions + 1)) << positions
        parents: Integers = (self._parent_sets[:, sets] << self.depth) | lower_bits | upper_bits
        return parents

    def get_markers(self, phenotypes: Integers) -> Integers:
        """Return the marker indices, [phenotypes, depth], including padding."""
        markers: Integers = self.marker_sets[phenotypes >> self.depth]
        return markers

    def get_lengths(self, phenotypes: Integers) -> Integers:
        """Return the number of markers in each phenotype."""
        lengths: Integers = (self.get_markers(phenotypes) != self.padding_marker).sum(axis=1)
        return lengths

    def get_terms(self, phenotypes: Integers) -> Integers:
        """Return [depth, phenotypes] of terms: twice the marker index, plus 1 if the marker is negative."""
        signs = (phenotypes >> np.arange(self.depth)[:, None]) & 1
        return np.asarray(2 * self.get_markers(phenotypes).T + signs, np.int64)

    def format_names(self, phenotypes: Integers, marker_names: Sequence[str]) -> list[str]:
        """Return names such as `CD4+ PD1+ CCR7-`, with the positive markers first."""
        names = []
        for padded_terms in self.get_terms(phenotypes).T:
            terms = sorted(padded_terms[padded_terms < 2 * self.padding_marker], key=lambda term: term % 2)
            names.append(" ".join(marker_names[term // 2] + "+-"[term % 2] for term in terms))
        return names

    def _iterate_pivots(self) -> Iterator[tuple[int, int, int]]:
        """Yield the prefix length, pivot marker and suffix length of each block of `marker_sets`, in order."""
        for length in range(1, self.depth + 1):
            prefix_length = (length - 1) // 2
            suffix_length = length // 2
            for pivot in range(prefix_length, self.marker_count - suffix_length):
                yield prefix_length, pivot, suffix_length

    def _get_suffix_slice(self, pivot: int, length: int) -> slice:
        """Return the range of the suffixes of `length` markers that are all above `pivot`."""
        return slice(-comb(self.marker_count - 1 - pivot, length), None)

    def _rank_sets(self, marker_sets: Integers) -> Integers:
        """Return consecutive ranks: by set length, and within a length by the combinatorial number system."""
        ranks = np.zeros(len(marker_sets), np.int64)
        for position, markers in enumerate(marker_sets.T):
            length_offset = comb(self.marker_count, position)
            increments = [length_offset + comb(marker, position + 1) for marker in range(self.marker_count)]
            ranks += np.array([*increments, 0])[markers]
        return ranks


def _check_size(marker_count: int, depth: int) -> None:
    if marker_count > MAX_MARKERS:
        raise LimitError(
            "too_many_markers",
            f"the panel has {marker_count:,} markers, above TerraFlow's limit of {MAX_MARKERS}. "
            f"Select fewer with {format_option('markers')}.",
        )
    if (phenotype_count := count_phenotypes(marker_count, depth)) > MAX_PHENOTYPES:
        max_depth = max(
            length for length in range(1, depth) if count_phenotypes(marker_count, length) <= MAX_PHENOTYPES
        )
        raise LimitError(
            "too_many_markers",
            f"{marker_count} markers give {phenotype_count:,} phenotypes of up to {depth} markers, above the limit of "
            f"{MAX_PHENOTYPES:,}. Select fewer markers with {format_option('markers')}, or use the setting "
            f"depth={max_depth}.",
        )
