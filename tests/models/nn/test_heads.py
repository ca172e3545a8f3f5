import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from cytoserve.models.card import Shape
from cytoserve.models.nn.heads import (
    FOREST_DEPTH,
    FOREST_SMOOTHING,
    RIDGE_PENALTY,
    RIDGE_TANH_SCALE,
    ForestHead,
    LinearHead,
    RidgeHead,
)
from cytoserve.models.optimising import draw_seed


def build_inputs(features):
    """Return a head's `features`, `present` and `covariates` for single-visit cases without covariates."""
    return torch.from_numpy(features).float()[:, None], torch.ones(len(features), 1), torch.zeros(len(features), 0)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("is_forest", [False, True])
def test_head_probabilities_match_scikit_learn(class_count, is_forest):
    labels = np.arange(300) % class_count
    features = (np.random.default_rng(0).normal(size=(300, 5)) + labels[:, None] / 3).astype(np.float32)
    shape = Shape(5, class_count)
    head = ForestHead(shape, 5, tree_count=10) if is_forest else LinearHead(shape, 5, inverse_penalty=0.1)
    torch.manual_seed(0)
    head.fit(*build_inputs(features[:200]), torch.from_numpy(labels[:200]), torch.arange(200))

    torch.manual_seed(0)
    if is_forest:
        reference = RandomForestClassifier(
            10, max_depth=FOREST_DEPTH, class_weight="balanced", random_state=draw_seed()
        )
    else:
        reference = LogisticRegression(alpha=10, class_weight="balanced")
    standardised_features = StandardScaler().fit(features[:200]).transform(features)
    expected = reference.fit(standardised_features[:200], labels[:200]).predict_proba(standardised_features)
    if is_forest:
        expected += FOREST_SMOOTHING
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(head(*build_inputs(features)).softmax(dim=1), expected, atol=1e-3)


def test_ridge_balances_classes_then_subjects():
    labels = np.repeat([0, 1], [20, 10])
    subjects = np.maximum(np.arange(30), 10)
    case_weights = np.repeat([1 / 220, 1 / 20], [11, 19])
    features = np.random.default_rng(0).normal(size=(30, 50))
    head = RidgeHead(Shape(50, 2), 50)
    head.fit(*build_inputs(features), torch.from_numpy(labels), torch.from_numpy(subjects))

    tanh_features = np.tanh(StandardScaler().fit_transform(features) / RIDGE_TANH_SCALE)
    penalty = RIDGE_PENALTY * np.cov(tanh_features.T, aweights=case_weights, bias=True).trace()
    expected = Ridge(penalty).fit(tanh_features, labels - 0.5, 30 * case_weights).predict(tanh_features)
    np.testing.assert_allclose(head(*build_inputs(features))[:, 1], expected, atol=1e-4)


def test_focused_ridge_detects_one_informative_feature_in_1000():
    labels = np.arange(440) % 2
    features = np.random.default_rng(0).normal(size=(440, 1000))
    features[:, 7] += 2 * labels

    def compute_test_auc(focus):
        head = RidgeHead(Shape(1000, 2), 1000, focus)
        head.fit(*build_inputs(features[:40]), torch.from_numpy(labels[:40]), torch.arange(40))
        return roc_auc_score(labels[40:], head(*build_inputs(features[40:]))[:, 1])

    assert compute_test_auc(focus=0) < 0.7
    assert compute_test_auc(focus=0.3) > 0.85
