import numpy as np

from cytoserve.evaluation.robustness import drop_visits
from cytoserve.models.variants import VARIANTS, VisitMode
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions
from tests.support.visit_designs import write_incomplete_tube_cohort


def test_dropping_visits_preserves_one_sample_of_each_tube(tmp_path):
    manifest_path = write_incomplete_tube_cohort(tmp_path)
    cohort = load_cohort(manifest_path, VARIANTS["means-lr"], CohortOptions(), VisitMode.LONGITUDINAL)
    for labelled_case in drop_visits(cohort, 0, np.random.default_rng(0)).cases:
        assert {case_sample.tube for case_sample in labelled_case.case.samples} == {"A", "B"}
