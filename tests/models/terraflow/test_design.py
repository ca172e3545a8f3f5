import numpy as np
import pytest
from scipy import stats

from cytoserve.models.terraflow.design import Design


def test_fdr_cutoff_matches_benjamini_hochberg():
    labels = np.arange(20) % 2
    design = Design(labels, np.arange(20), 2)
    abundances = np.random.default_rng(0).normal(size=(500, 20)) + np.linspace(0, 2, 500)[:, None] * labels
    expected = stats.false_discovery_control(stats.pearsonr(abundances, labels[None], axis=1).pvalue) <= 0.05
    strengths = abs(design.compute_correlations(abundances))
    assert 0 < expected.sum() < 500
    np.testing.assert_array_equal(strengths[:, 0] >= design.compute_fdr_cutoff(strengths, 0.05), expected)


def test_paired_design_matches_paired_t_test_and_permutes_within_subjects():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(9, 2))
    design = Design(np.arange(18) % 2, np.arange(18) // 2, 2)
    correlation = design.compute_correlations(values.reshape(1, -1)).item()
    t_statistic = correlation * np.sqrt(design.degrees_of_freedom / (1 - correlation**2))
    assert t_statistic == pytest.approx(stats.ttest_rel(values[:, 1], values[:, 0]).statistic, rel=1e-4)
    permuted_targets = design.permute_targets(rng).reshape(9, 2)
    np.testing.assert_allclose(np.sort(permuted_targets), design.targets.reshape(9, 2))
    assert (permuted_targets != design.targets.reshape(9, 2)).any()


def test_repeated_samples_of_subject_count_once():
    values = np.random.default_rng(0).normal(size=(1, 10))
    labels = np.arange(10) % 2
    design = Design(np.repeat(labels, 3), np.repeat(np.arange(10), 3), 2)
    expected = Design(labels, np.arange(10), 2).compute_correlations(values)
    assert design.degrees_of_freedom == 8
    assert design.compute_correlations(np.repeat(values, 3, axis=1)) == pytest.approx(expected, abs=1e-5)
