"""Mergeable reductions of the cell outputs of a sample, computed block by block.

Every pool has two methods:

- `reduce(outputs, weights, arrays)` maps one block's [outputs, ..., cells] to its state, [state values, ...].
  `weights` is [cells], the number of cells that each one represents, or None for 1. `arrays` is the namespace of both.
- `merge(states)` maps the states of all blocks, stacked in order, to [pooled values, ...].

Every pooled value is normalised by the cell count, so it does not depend on the sample's size.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import numpy as np

from cytoserve.data.arrays import NUMPY, Array, Floats, Namespace

GROUPS_PER_BINCOUNT = 8
"""A matrix product sums this many groups in the time that `bincount` takes for one output."""


@dataclass(frozen=True)
class MeanPool:
    """The mean of each output over the cells."""

    kind: Literal["mean"] = "mean"

    def reduce(self, outputs: Array, weights: Array | None, arrays: Namespace) -> Floats:
        """Return the sum of each output, followed by the cell count."""
        cell_count = outputs.shape[-1] if weights is None else float(weights.sum())
        sums = arrays.to_numpy((outputs if weights is None else outputs * weights).sum(axis=-1)).astype(np.float64)
        return np.concatenate([sums, np.full_like(sums[:1], cell_count)])

    def merge(self, states: Floats) -> Floats:
        totals = states.sum(axis=0)
        pooled_features: Floats = totals[:-1] / totals[-1]
        return pooled_features


@dataclass(frozen=True)
class GroupPool:
    """Sums by group, divided by the sample's cell count. The last output is the cell's group index.

    The pooled values are [outputs, groups], flattened. The last row holds each group's fraction of the cells.
    """

    group_count: int
    kind: Literal["group"] = "group"

    def reduce(self, outputs: Array, weights: Array | None, arrays: Namespace) -> Floats:
        """Return the sum of each output by group, followed by the cell count of each group."""
        if self.group_count > GROUPS_PER_BINCOUNT * (len(outputs) - 1):
            weighted_outputs = outputs[:-1] if weights is None else outputs[:-1] * weights
            return np.concatenate(_sum_by_bin(outputs[-1], self.group_count, [*weighted_outputs, weights], arrays))
        xp = arrays.xp
        group_indices = xp.arange(self.group_count, dtype=outputs.dtype, device=arrays.device)[:, None]
        membership = xp.asarray(outputs[-1][..., None, :] == group_indices, dtype=outputs.dtype)
        if weights is not None:
            membership *= weights
        sums = xp.moveaxis(outputs[:-1], 0, -2) @ membership.mT
        table = arrays.to_numpy(xp.concatenate([sums, membership.sum(axis=-1)[..., None, :]], axis=-2))
        return np.moveaxis(table.reshape(*table.shape[:-2], -1), -1, 0).astype(np.float64)

    def merge(self, states: Floats) -> Floats:
        totals = states.sum(axis=0)
        pooled_features: Floats = totals / totals[-self.group_count :].sum(axis=0)
        return pooled_features


@dataclass(frozen=True)
class HistogramPool:
    """Each output's quantiles at `levels`, or the mean of its values above each quantile, from a histogram.

    The pooled values are [levels, outputs], flattened. Values are clipped to [`low`, `high`], and are assumed to be
    uniformly distributed within a bin.
    """

    low: float
    high: float
    bin_count: int
    levels: list[float]
    statistic: Literal["quantile", "mean_above"] = "quantile"
    kind: Literal["histogram"] = "histogram"

    def reduce(self, outputs: Array, weights: Array | None, arrays: Namespace) -> Floats:
        """Return the histogram of each output: [bins, outputs], flattened."""
        bin_indices = outputs - self.low
        bin_indices *= self.bin_count / (self.high - self.low)
        arrays.xp.clip(bin_indices, 0, self.bin_count - 1, out=bin_indices)
        (counts,) = _sum_by_bin(bin_indices, self.bin_count, [weights], arrays)
        return counts.reshape(-1, *outputs.shape[1:-1])

    def merge(self, states: Floats) -> Floats:
        counts = states.sum(axis=0).reshape(self.bin_count, -1)
        bin_mass = counts / counts.sum(axis=0)
        preceding_mass = bin_mass.cumsum(axis=0) - bin_mass
        bin_width = (self.high - self.low) / self.bin_count
        pooled_features = []
        for level in self.levels:
            # The margin of 1e-9 makes a level that falls exactly between two cells independent of rounding errors.
            fraction_below = ((level + 1e-9 - preceding_mass) / np.maximum(bin_mass, 1e-300)).clip(0, 1)
            if self.statistic == "quantile":
                pooled_features.append(self.low + bin_width * fraction_below.sum(axis=0))
            else:
                midpoints = self.low + bin_width * (np.arange(self.bin_count)[:, None] + (1 + fraction_below) / 2)
                pooled_features.append((bin_mass * (1 - fraction_below) * midpoints).sum(axis=0) / (1 - level))
        return np.array(pooled_features).reshape(-1, *states.shape[2:])


@dataclass(frozen=True)
class PoolPart:
    """A pool over `output_count` consecutive outputs, beginning at index `start`."""

    pool: MeanPool | GroupPool | HistogramPool
    start: int
    output_count: int

    @property
    def state_size(self) -> int:
        return len(self.pool.reduce(np.zeros((self.output_count, 1), np.float32), None, NUMPY))


@dataclass(frozen=True)
class JoinedPool:
    """The concatenation of several pools, each over a range of the outputs."""

    parts: list[PoolPart]
    kind: Literal["joined"] = "joined"

    def reduce(self, outputs: Array, weights: Array | None, arrays: Namespace) -> Floats:
        return np.concatenate(
            [
                part.pool.reduce(outputs[part.start : part.start + part.output_count], weights, arrays)
                for part in self.parts
            ]
        )

    def merge(self, states: Floats) -> Floats:
        part_states = np.split(states, list(accumulate(part.state_size for part in self.parts[:-1])), axis=1)
        return np.concatenate([part.pool.merge(state) for part, state in zip(self.parts, part_states, strict=True)])


type Pool = MeanPool | GroupPool | HistogramPool | JoinedPool


def pool_sample(pool: Pool, outputs: Floats) -> Floats:
    """Pool a sample's [outputs, cells] as a single block, and return [pooled values]."""
    return pool.merge(pool.reduce(outputs, None, NUMPY)[None])


def _sum_by_bin(bin_indices: Array, bin_count: int, weight_sets: list[Array | None], arrays: Namespace) -> list[Floats]:
    """Return a weighted histogram, [bins, ...], of `bin_indices`, [..., cells], for each of `weight_sets`."""
    xp = arrays.xp
    row_count = math.prod(bin_indices.shape[:-1])
    flat_indices = xp.asarray(bin_indices, dtype=xp.int64).reshape(row_count, -1)
    flat_indices += bin_count * xp.arange(row_count, device=arrays.device)[:, None]
    histograms: list[Floats] = []
    for weights in weight_sets:
        flat_weights = None
        if weights is not None:
            flat_weights = xp.asarray(xp.broadcast_to(weights, bin_indices.shape), dtype=xp.float64).reshape(-1)
        sums = arrays.to_numpy(xp.bincount(flat_indices.reshape(-1), flat_weights, minlength=bin_count * row_count))
        histogram = sums.reshape(row_count, bin_count).T.reshape(bin_count, *bin_indices.shape[:-1])
        histograms.append(histogram.astype(np.float64))
    return histograms
