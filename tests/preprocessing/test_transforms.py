import numpy as np
import pytest
import torch

from cytoserve.data.arrays import NUMPY, Namespace
from cytoserve.errors import InputError
from cytoserve.preprocessing import transforms
from cytoserve.preprocessing.transforms import Transform, TransformTable

TRANSFORMS = [Transform.parse(text) for text in ("arcsinh:5", "arcsinh:150", "logicle", "logicle:4194304", "none")]


@pytest.fixture(params=[False, True], ids=["interpolated", "computed"])
def arcsinh_implementation(request, monkeypatch):
    monkeypatch.setattr(transforms, "NUMPY_VECTORISES_ARCSINH", request.param)


@pytest.mark.parametrize("arrays", [NUMPY, Namespace(torch, "cpu")], ids=["numpy", "torch"])
def test_lookup_table_matches_exact_transforms(arrays, arcsinh_implementation):
    rng = np.random.default_rng(0)
    values = np.append(rng.choice([-1, 1], 20_000) * 10 ** rng.uniform(-6, 7, 20_000), [0.0, -0.0]).astype(np.float32)
    actual = TransformTable(TRANSFORMS, arrays).apply(arrays.to_device(np.tile(values, (len(TRANSFORMS), 1))))
    expected = [transform(values.astype(np.float64)) for transform in TRANSFORMS]
    np.testing.assert_allclose(arrays.to_numpy(actual), expected, atol=6e-6, rtol=0)


def test_logicle_maps_zero_to_linear_width_and_top_to_one():
    np.testing.assert_allclose(Transform.parse("logicle")(np.array([0.0, 262_144.0])), [0.5 / 4.5, 1])


def test_non_finite_values_remain_non_finite(arcsinh_implementation):
    values = np.array([[np.nan, np.inf, -np.inf]], np.float32)
    assert not np.isfinite(TransformTable(TRANSFORMS[:1], NUMPY).apply(values)).any()


@pytest.mark.parametrize("text", ["log", "arcsinh", "arcsinh:0", "arcsinh:x", "arcsinh:inf", "none:3"])
def test_invalid_transform_is_rejected(text):
    with pytest.raises(InputError, match="arcsinh:COFACTOR"):
        Transform.parse(text)
