import numpy as np
import pytest

import cytoserve
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.fit import fit_models
from cytoserve.training.folds import create_folds
from cytoserve.training.phenotypes import NO_PHENOTYPE, find_phenotypes, hold_out_phenotypes
from tests.support import cohorts
from tests.support.leukaemias import PHENOTYPES, simulate_marrow, write_patient_cohort, write_spike_in_cohort

CSNN_MRD = VARIANTS["csnn-mrd"]
SETTINGS = {"steps": 300, "hidden": (16, 16)}


def test_phenotype_that_every_donor_has_is_held_out_of_one_fold(tmp_path):
    cohort, options = load_cohort(write_spike_in_cohort(tmp_path), CSNN_MRD, CohortOptions()), TrainingOptions(jobs=1)
    (model,) = fit_models(cohort, [np.arange(15)], CSNN_MRD, CSNN_MRD.family.settings(**SETTINGS), options)
    phenotypes = find_phenotypes(model.create_scorer(), cohort)
    by_donor = phenotypes.indices.reshape(3, 5)
    assert (by_donor == by_donor[0]).all()
    assert sorted(by_donor[0]) == [NO_PHENOTYPE, 0, 1, 2, 3]

    folds = hold_out_phenotypes(create_folds(cohort, options), phenotypes, burden_tube=0)
    unseen_phenotypes = [
        set(phenotypes.indices[fold.held_out]) - set(phenotypes.indices[fold.training]) for fold in folds
    ]
    assert sorted(index for indices in unseen_phenotypes for index in indices) == [0, 1, 2, 3]
    assert max(map(len, unseen_phenotypes)) == 2


def test_labels_only_produce_limits_and_a_burden(tmp_path):
    manifest = write_patient_cohort(tmp_path)
    result = cytoserve.train(manifest, "csnn-mrd", burden="none", folds=3, jobs=1, set=SETTINGS)
    specimen = cohorts.make_sample(simulate_marrow(np.random.default_rng(1), 20_000, 0.02, PHENOTYPES[0]))
    burden = result.predictor.predict(specimen).burden
    assert burden.fraction == pytest.approx(0.02, rel=0.15)
    assert 0 < burden.lob < burden.lod < 0.02
    assert "burden_error" not in result.metrics
