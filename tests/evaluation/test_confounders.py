import pytest

from cytoserve.evaluation.confounders import find_confounders
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions
from tests.support import cohorts
from tests.support.visit_designs import write_visit_cohort


def find_manifest_confounders(manifest_path):
    return find_confounders(load_cohort(manifest_path, VARIANTS["means-lr"], CohortOptions()), seed=0)


def test_balanced_design_produces_no_warning(tmp_path):
    assert find_manifest_confounders(write_visit_cohort(tmp_path)) == []


@pytest.mark.parametrize(
    ("design", "confounder"),
    [
        ({"get_cell_count": lambda label: 200 + 50 * label}, "number of cells"),
        ({"get_batch": lambda subject_index: subject_index % 2}, "batch"),
        ({"get_visits": lambda label: "ab"[: 1 + label]}, "visits"),
    ],
)
def test_metadata_that_predicts_label_produces_one_warning(tmp_path, design, confounder):
    (warning,) = find_manifest_confounders(write_visit_cohort(tmp_path, **design))
    assert confounder in warning.partition("AUC")[0]


@pytest.mark.filterwarnings("error::UserWarning")
def test_constant_cell_count_produces_no_confounder_or_library_warning(tmp_path):
    manifest_path = cohorts.write_typed_cohort(
        tmp_path, [0, 1], subject_count=54, get_cell_count=lambda label: 2000, feature_count=2
    )
    assert find_manifest_confounders(manifest_path) == []
