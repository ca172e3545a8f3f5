"""Training on an h5ad cohort of gene counts, and prediction with the registered model."""

import numpy as np
import pytest

import cytoserve
from cytoserve.errors import InputError
from tests.support import cohorts
from tests.support.commands import run_cli
from tests.support.h5ad_files import GENES, SIGNAL_GENES, save_h5ad, simulate_counts


@pytest.fixture(scope="module")
def cohort_path(tmp_path_factory):
    """The h5ad cohort on which the registered model `genes` was trained."""
    path = save_h5ad(simulate_counts(), tmp_path_factory.mktemp("genes") / "cohort.h5ad")
    options = ["--genes", 10, "--folds", 2, "--json", *cohorts.FAST_CSNN_OPTIONS]
    result = run_cli("train", path, "--model", "csnn-class", "--name", "genes", *options)
    assert result.status == 0, result.stderr
    assert result.records[0]["metrics"]["auc"] > 0.9
    assert "raw counts" in result.stderr
    return path


@pytest.fixture
def first_sample():
    counts = simulate_counts()
    return counts[counts.obs.sample_id == counts.obs.sample_id.iloc[0]].copy()


def test_variable_genes_are_stored_with_model(cohort_path):
    panel = cytoserve.load("genes").card.tubes[0].panel
    assert len(panel.names) == 10
    assert set(SIGNAL_GENES) <= set(panel.names)


def test_prediction_is_equal_for_cohort_file_anndata_and_table(cohort_path, first_sample, tmp_path):
    records = run_cli("predict", "genes", "--manifest", cohort_path, "--json", "--cells", tmp_path / "scores").records
    assert (len(records), records[0]["case"]) == (8, first_sample.obs.sample_id.iloc[0])
    assert len(list((tmp_path / "scores").glob("run*.parquet"))) == 8
    reordered_path = save_h5ad(first_sample[:, ::-1].copy(), tmp_path / "reordered.h5ad")
    predictor = cytoserve.load("genes")
    for source in (
        reordered_path,
        reordered_path.read_bytes(),
        first_sample,
        first_sample[:, ::-1],
        first_sample.to_df().assign(UNSEEN=9),
    ):
        probabilities = predictor.predict(source).prediction.probabilities
        assert probabilities == pytest.approx(records[0]["prediction"]["probabilities"], abs=1e-5)


def test_pooled_rescaled_or_incomplete_sample_is_rejected(cohort_path, first_sample):
    table = first_sample.to_df()
    predictor = cytoserve.load("genes")
    for source, code in [
        (cohort_path, "several_samples"),
        (simulate_counts(), "several_samples"),
        (np.log1p(table), "wrong_scale"),
        (table[GENES[:30]], "missing_markers"),
    ]:
        with pytest.raises(InputError) as raised:
            predictor.predict(source)
        assert raised.value.code == code
