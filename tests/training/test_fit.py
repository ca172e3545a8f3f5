import numpy as np

from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.fit import fit_models
from cytoserve.training.training_data import create_training_set
from tests.support import cohorts


def test_training_set_is_independent_of_held_out_files(tmp_path):
    manifest_path = cohorts.write_binary_cohort(tmp_path, subject_count=8, cell_count=100)

    def load_first_six_cases():
        cohort = load_cohort(manifest_path, VARIANTS["csnn-class"], CohortOptions())
        return create_training_set(cohort, np.arange(6), cohort.tubes[0], [], TrainingOptions())[0]

    original_set = load_first_six_cases()
    brighter_events = 2 * cohorts.simulate_cells(np.random.default_rng(3), 500, 0.9)
    (tmp_path / "s7.fcs").write_bytes(write_fcs(brighter_events, cohorts.make_channels()))
    reloaded_set = load_first_six_cases()
    assert original_set.panel == reloaded_set.panel
    assert original_set.cells.equal(reloaded_set.cells)


def test_auto_reports_no_inner_auc_if_cohort_is_too_small_to_split(tmp_path):
    variant = VARIANTS["auto"]
    manifest_path = cohorts.write_binary_cohort(tmp_path, subject_count=3, cell_count=100)
    cohort = load_cohort(manifest_path, variant, CohortOptions())
    (model,) = fit_models(cohort, [np.arange(3)], variant, variant.family.settings(trees=2), TrainingOptions(jobs=1))
    findings = model.fits[0].findings
    assert "no classifier could be tested" in findings["notes"][0]
    assert not findings["tables"]
