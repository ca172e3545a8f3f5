import numpy as np
import pytest
import torch

from cytoserve.data.arrays import NUMPY, Namespace
from cytoserve.models.pooling import GroupPool, HistogramPool, JoinedPool, MeanPool, PoolPart, pool_sample

RNG = np.random.default_rng(0)
OUTPUTS = np.vstack([RNG.normal(0, 1, (3, 5000)), RNG.integers(0, 4, 5000)]).astype(np.float32)
JOINED_POOL = JoinedPool(
    [
        PoolPart(MeanPool(), 0, 2),
        PoolPart(HistogramPool(-8, 8, 512, [0.1, 0.99]), 1, 2),
        PoolPart(HistogramPool(-8, 8, 512, [0.99], "mean_above"), 0, 1),
        PoolPart(GroupPool(5), 2, 2),
    ]
)


def test_pooled_values_match_numpy():
    group_masks = [OUTPUTS[3] == group for group in range(5)]
    expected = [
        *OUTPUTS[:2].mean(axis=1),
        *np.quantile(OUTPUTS[1:3], [0.1, 0.99], axis=1).ravel(),
        np.sort(OUTPUTS[0])[-50:].mean(),
        *(OUTPUTS[2, mask].sum() / 5000 for mask in group_masks),
        *(mask.mean() for mask in group_masks),
    ]
    pooled_features = pool_sample(JOINED_POOL, OUTPUTS)
    np.testing.assert_allclose(pooled_features, expected, atol=16 / 512)
    np.testing.assert_allclose(pooled_features[-10:], expected[-10:], atol=1e-6)


@pytest.mark.parametrize("group_count", [4, 200], ids=["matmul", "bincount"])
def test_group_pool_computes_weighted_sums(group_count):
    weights = np.random.default_rng(2).uniform(1, 3, 5000).astype(np.float32)
    expected = [np.bincount(OUTPUTS[3].astype(int), weights * row, group_count) for row in (*OUTPUTS[:3], 1)]
    state = GroupPool(group_count).reduce(OUTPUTS, weights, NUMPY)
    np.testing.assert_allclose(state, np.ravel(expected), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("arrays", [NUMPY, Namespace(torch, "cpu")], ids=["numpy", "torch"])
def test_weighted_blocks_equal_repeated_cells(arrays: Namespace):
    weights = np.random.default_rng(1).integers(1, 4, 5000)
    stacked_outputs = np.stack([OUTPUTS, OUTPUTS], axis=1)
    states = []
    for block in (slice(7), slice(7, None)):
        block_weights = arrays.to_device(weights[block].astype(np.float32))
        states.append(JOINED_POOL.reduce(arrays.to_device(stacked_outputs[..., block]), block_weights, arrays))
    expected = pool_sample(JOINED_POOL, OUTPUTS.repeat(weights, axis=1))
    np.testing.assert_allclose(JOINED_POOL.merge(np.stack(states)).T, [expected, expected], atol=1e-6)
