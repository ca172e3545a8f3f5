import pytest

import cytoserve
from tests.support import h5ad_files
from tests.support.commands import run_cli


@pytest.fixture(scope="session")
def cll_predictor(cll):
    return cytoserve.load("cll/1")


@pytest.fixture(scope="session")
def gene_cohort_path(tmp_path_factory):
    """An h5ad cohort of counts, on which the attention model `report-genes` is trained and registered."""
    path = h5ad_files.save_h5ad(h5ad_files.simulate_counts(), tmp_path_factory.mktemp("genes") / "cohort.h5ad")
    options = ["--cell-type", "cell_type", "--folds", 0, "--jobs", 1]
    command_result = run_cli("train", path, "--model", "mil-ha", "--name", "report-genes", *options)
    assert command_result.status == 0, command_result.stderr
    return path
