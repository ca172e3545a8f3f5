import numpy as np
import pytest
import torch

from cytoserve.engine.predictor import Predictor
from cytoserve.errors import InputError
from cytoserve.evaluation.metrics import compute_metrics
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.cross_validation import cross_validate
from cytoserve.training.fit import fit_models
from cytoserve.workflows.pipeline import train_model
from tests.support import cohorts
from tests.support.models import create_predictor

OPTIONS = TrainingOptions(folds=2, jobs=1)
MIL_HA = VARIANTS["mil-ha"]


def fit_model(manifest, variant_name, **overrides):
    """Return the model that is fitted to all cases of `manifest`, and the cohort."""
    variant = VARIANTS[variant_name]
    cohort = load_cohort(manifest, variant, CohortOptions())
    settings = variant.family.settings(**overrides)
    (model,) = fit_models(cohort, [np.arange(len(cohort.cases))], variant, settings, OPTIONS)
    return model, cohort


def get_detail(result, name):
    (values,) = [detail.values for detail in result.details if detail.name == name]
    return values


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    manifest = cohorts.write_typed_cohort(tmp_path_factory.mktemp("typed"), effects=[0, 1.5])
    cohort = load_cohort(manifest, MIL_HA, CohortOptions(covariates=["age"]))
    return Predictor.from_model(train_model(cohort, MIL_HA, MIL_HA.family.settings(), OPTIONS).model, "cpu")


@pytest.fixture(scope="module")
def cells():
    return cohorts.simulate_typed_cells(np.random.default_rng(5), 30_000, 1.5)


def test_permutation_test_identifies_only_planted_rare_type(predictor: Predictor):
    findings = predictor.card.tubes[0].findings
    assert findings["facts"]["critical_cell_types"] == ["pDC"]
    assert findings["heat_maps"][0]["rows"][0] == "pDC"
    assert set(findings["heat_maps"][0]["columns"][:3]) == {"F0", "F1", "F2"}
    assert set(list(predictor.card.importances)[:3]) == {"F0", "F1", "F2"}


def test_contributions_sum_to_calibrated_log_odds(predictor: Predictor, cells):
    result = predictor.predict(cells, covariates={"age": 70})
    log_odds = np.log(result.prediction.probabilities["1"] / result.prediction.probabilities["0"])
    baseline = get_detail(result, "logit")["baseline"]
    type_contributions = get_detail(result, "cell_type_contributions")
    scores_by_type = cells.assign(score=result.cell_scores.astype(float)).groupby("cell_type")["score"].sum()
    assert result.cell_scores.sum(dtype=float) + baseline == pytest.approx(log_odds, abs=1e-5)
    assert sum(type_contributions.values()) + baseline == pytest.approx(log_odds, abs=1e-5)
    assert scores_by_type.to_dict() == pytest.approx(type_contributions, abs=1e-5)


@pytest.mark.parametrize("variant_name", ["mil-ha", "mil-cta", "mil-cell", "mil-mean"])
def test_three_class_logits_match_equations_and_decompose(variant_name, tmp_path, cells):
    manifest = cohorts.write_typed_cohort(tmp_path, effects=[0, 2, -2], subject_count=12)
    model, cohort = fit_model(manifest, variant_name, steps=30, permutations_per_type=0, equal_cells=False)
    (network,) = model.networks
    panel = model.spec.tubes[0].panel
    result = create_predictor(model, cohort).predict(cells)
    inputs = torch.tensor(((cells[panel.names] - panel.means) / panel.deviations).to_numpy(np.float32))
    embeddings = network.encoder(inputs.T).T.double()
    cell_types = cells["cell_type"].to_numpy()
    *class_weights, type_query, cell_query = network.readout.weight.double()

    def pool_with_attention(rows, query):
        return torch.softmax(rows @ query, dim=0) @ rows

    if variant_name in ("mil-cta", "mil-mean"):
        cell_query = torch.zeros_like(cell_query)
    if variant_name in ("mil-ha", "mil-cta"):
        type_embeddings = [pool_with_attention(embeddings[cell_types == name], cell_query) for name in panel.cell_types]
        sample_embedding = pool_with_attention(torch.stack(type_embeddings), type_query)
    else:
        sample_embedding = pool_with_attention(embeddings, cell_query)
    logits = torch.stack(class_weights) @ sample_embedding + network.bias
    assert list(result.prediction.probabilities.values()) == pytest.approx(logits.softmax(0).tolist(), abs=1e-5)
    total = result.cell_scores.sum(dtype=float) + get_detail(result, "logit")["baseline"]
    assert total == pytest.approx(float(logits.max()), abs=1e-5)


def test_absent_type_has_zero_attention(predictor: Predictor, cells):
    result = predictor.predict(cells[cells["cell_type"] != "pDC"], covariates={"age": 50})
    attention = get_detail(result, "cell_type_attention")
    assert attention["pDC"] == 0
    assert sum(attention.values()) == pytest.approx(1)


def test_unknown_type_is_counted_flagged_and_excluded(predictor: Predictor, cells):
    is_plasma = (cells["cell_type"] == "plasma").to_numpy()
    result = predictor.predict(cells.replace({"cell_type": {"plasma": "mast"}}), covariates={"age": 50})
    expected = predictor.predict(cells[~is_plasma], covariates={"age": 50})
    (flag,) = [flag for flag in result.flags if flag.code == "unknown_cell_types"]
    assert f"{is_plasma.sum():,} cells" in flag.message
    assert "mast" in flag.message
    assert np.array_equal(np.isnan(result.cell_scores), is_plasma)
    assert result.prediction.probabilities == pytest.approx(expected.prediction.probabilities, abs=1e-6)


def test_sample_without_cell_type_column_is_rejected(predictor: Predictor, cells):
    with pytest.raises(InputError, match="cell_type"):
        predictor.predict(cells.drop(columns="cell_type"), covariates={"age": 50})


@pytest.mark.parametrize(("equal_cells", "expected_auc"), [(True, 0.5), (False, 1)])
def test_equal_cells_prevents_label_leakage_from_sample_size(tmp_path, equal_cells, expected_auc):
    """A small sample is identifiable by its missing rare types and noisy means."""
    manifest = cohorts.write_typed_cohort(
        tmp_path, [0, 0], subject_count=120, get_cell_count=lambda label: 400 if label else 40
    )
    cohort = load_cohort(manifest, MIL_HA, CohortOptions())
    settings = MIL_HA.family.settings(equal_cells=equal_cells)
    metrics = compute_metrics(cross_validate(cohort, MIL_HA, settings, OPTIONS), seed=0)
    assert metrics["auc"] == pytest.approx(expected_auc, abs=0.2)


def test_types_default_to_clusters_named_by_markers(tmp_path):
    model, _ = fit_model(
        cohorts.write_binary_cohort(tmp_path), "mil-cta", clusters=4, steps=20, permutations_per_type=0
    )
    names = model.spec.tubes[0].detail_names["cell_type_attention"]
    assert len(set(names)) == 4
    assert sum(name.startswith("CD19+ CD34+") for name in names) == 1
