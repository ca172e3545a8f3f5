import numpy as np
import pytest
from scipy import linalg

from cytoserve.evaluation.validation.report import fit_deming_regression


def test_deming_regression_equals_major_axis():
    points = np.random.default_rng(0).multivariate_normal([1, 2], [[1, 1.2], [1.2, 2]], 50)
    major_axis = linalg.eigh(np.cov(points.T))[1][:, -1]
    expected_slope = major_axis[1] / major_axis[0]
    expected_intercept = points[:, 1].mean() - expected_slope * points[:, 0].mean()
    assert fit_deming_regression(points) == pytest.approx((expected_slope, expected_intercept))
