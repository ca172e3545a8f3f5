"""Classifiers on one feature vector per case. They are stored and evaluated in torch, whichever library fits them."""

import warnings
from abc import ABC, abstractmethod

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from cytoserve.models.card import Shape
from cytoserve.models.optimising import draw_seed

MAX_Z_SCORE = 5.0
MIN_DEVIATION = 1e-3
FOREST_DEPTH = 8
FOREST_SMOOTHING = 0.01
"""Added to a forest's class probabilities, so that their logarithms are finite."""
RIDGE_PENALTY = 0.2
RIDGE_TANH_SCALE = 2.0


def append_visit_changes(features: Tensor, present: Tensor) -> Tensor:
    """Append each feature's difference from the case's mean over its visits.

    Args:
        features: [cases, visits, features].
        present: [cases, visits] of 0 or 1.

    Returns:
        [cases, visits, 2 * features].
    """
    weights = (present / present.sum(dim=1, keepdim=True))[:, :, None]
    return torch.cat([features, features - (features * weights).sum(dim=1, keepdim=True)], dim=2)


def compute_moments(features: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation, each [visits, features], over the cases that have each visit.

    Args:
        features: [cases, visits, features].
        present: [cases, visits] of 0 or 1.
    """
    weights = (present / present.sum(dim=0).clamp(min=1))[:, :, None]
    means = (features * weights).sum(dim=0)
    return means, ((features - means).square() * weights).sum(dim=0).sqrt().clamp(min=MIN_DEVIATION)


class Head(nn.Module, ABC):
    """A classifier on the standardised features of all visits, concatenated with the covariates.

    A missing visit is imputed with the training mean.

    Attributes:
        name: The classifier's name in findings.
        means: [visits, features], from training.
        deviations: [visits, features], from training.
    """

    name: str
    means: Tensor
    deviations: Tensor

    def __init__(self, shape: Shape, feature_count: int) -> None:
        super().__init__()
        self.class_count = shape.classes
        self.input_count = shape.visits * feature_count + shape.covariates
        self.register_buffer("means", torch.zeros(shape.visits, feature_count))
        self.register_buffer("deviations", torch.ones(shape.visits, feature_count))

    def forward(self, features: Tensor, present: Tensor, covariates: Tensor) -> Tensor:
        """Return zero-mean logits, [cases, classes], for arguments as in `fit`."""
        logits = self._compute_logits(self._build_inputs(features, present, covariates))
        return logits - logits.mean(dim=1, keepdim=True)

    def fit(self, features: Tensor, present: Tensor, covariates: Tensor, labels: Tensor, subjects: Tensor) -> None:
        """Fit the standardisation and the classifier.

        Args:
            features: [cases, visits, features].
            present: [cases, visits] of 0 or 1.
            covariates: [cases, covariates].
            labels: [cases] of class indices.
            subjects: [cases] of subject indices.
        """
        self.means, self.deviations = compute_moments(features, present)
        with warnings.catch_warnings(action="ignore"):  # A lasso that has not converged is still a usable classifier.
            self._fit_classifier(self._build_inputs(features, present, covariates), labels, subjects)

    def _build_inputs(self, features: Tensor, present: Tensor, covariates: Tensor) -> Tensor:
        z_scores = ((features - self.means) / self.deviations).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
        return torch.cat([(z_scores * present[:, :, None]).flatten(start_dim=1), covariates], dim=1)

    @abstractmethod
    def _compute_logits(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def _fit_classifier(self, inputs: Tensor, labels: Tensor, subjects: Tensor) -> None: ...


class LinearHead(Head):
    """Class-balanced logistic regression with an L2 penalty, or L1 if `lasso`, of strength `1 / inverse_penalty`."""

    weights: Tensor
    biases: Tensor

    def __init__(self, shape: Shape, feature_count: int, inverse_penalty: float, lasso: bool = False) -> None:
        super().__init__(shape, feature_count)
        self.name = "lasso" if lasso else "logistic regression"
        self._inverse_penalty = inverse_penalty
        self._lasso = lasso
        self.register_buffer("weights", torch.zeros(self.input_count, shape.classes))
        self.register_buffer("biases", torch.zeros(shape.classes))

    def _compute_logits(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weights + self.biases

    def _fit_classifier(self, inputs: Tensor, labels: Tensor, subjects: Tensor) -> None:
        model = LogisticRegression(
            alpha=1 / self._inverse_penalty, l1_ratio=float(self._lasso), class_weight="balanced", max_iter=500
        )
        model.fit(inputs.double().numpy(), labels.numpy())
        # For two classes, scikit-learn returns the coefficients of the last class only.
        self.weights.zero_()[:, -len(model.coef_) :] = torch.from_numpy(model.coef_.T).float()
        self.biases.zero_()[-len(model.coef_) :] = torch.from_numpy(model.intercept_)


class RidgeHead(Head):
    """Weighted ridge regression on one-hot labels, solved in the dual so that thousands of features are cheap.

    With X [cases, inputs] the centred tanh(input / RIDGE_TANH_SCALE), and Y [cases, classes] the centred labels:

        W = D Xᵀ (X D Xᵀ + Λ)⁻¹ Y,      D = diag(softmax(focus · n r²))

    Λ is diagonal, and inversely proportional to the case weights. D holds the features' prior variances, where r² is
    the fraction of a feature's variance that the labels explain and n is the effective number of cases. `focus=0`
    defines a uniform prior, which suits a signal in many features. At 0.5, D approximates the likelihood ratios.
    """

    weights: Tensor
    biases: Tensor

    def __init__(self, shape: Shape, feature_count: int, focus: float = 0.0) -> None:
        super().__init__(shape, feature_count)
        self.name = "focused ridge" if focus else "ridge"
        self._focus = focus
        self.register_buffer("weights", torch.zeros(self.input_count, shape.classes))
        self.register_buffer("biases", torch.zeros(shape.classes))

    def _compute_logits(self, inputs: Tensor) -> Tensor:
        return torch.tanh(inputs / RIDGE_TANH_SCALE) @ self.weights + self.biases

    def _fit_classifier(self, inputs: Tensor, labels: Tensor, subjects: Tensor) -> None:
        # Classes have equal weight. Within a class, subjects have equal weight, whatever their number of cases.
        one_hot = nn.functional.one_hot(labels, self.class_count).double()
        units = subjects * self.class_count + labels
        case_weights = 1 / units.bincount()[units].double()
        case_weights /= one_hot @ (case_weights @ one_hot) * self.class_count
        inputs = torch.tanh(inputs / RIDGE_TANH_SCALE).double()
        input_means = case_weights @ inputs
        inputs -= input_means

        between_class_variances = self.class_count * ((one_hot.T * case_weights) @ inputs).square().sum(dim=0)
        r_squared = between_class_variances / (case_weights @ inputs.square() + 1e-6)
        scaled_inputs = inputs * torch.softmax(self._focus * r_squared / case_weights.square().sum(), dim=0)
        kernel = scaled_inputs @ inputs.T
        penalties = RIDGE_PENALTY * (case_weights @ kernel.diagonal() + 1e-9) / (case_weights * len(case_weights))
        weights = scaled_inputs.T @ torch.linalg.solve(kernel + penalties.diag(), one_hot - 1 / self.class_count)
        self.weights.copy_(weights)
        self.biases.copy_(-input_means @ weights)


class ForestHead(Head):
    """A random forest whose trees are padded to perfect binary trees, so that all are traversed in parallel.

    Node 1 is the root, and the children of node n are 2n and 2n + 1.

    Attributes:
        columns: [trees, nodes], the index of the input that each node tests.
        thresholds: [trees, nodes]. A larger input selects the right child.
        leaves: [trees, leaves, classes] of class probabilities.
    """

    name = "forest"
    columns: Tensor
    thresholds: Tensor
    leaves: Tensor

    def __init__(self, shape: Shape, feature_count: int, tree_count: int) -> None:
        super().__init__(shape, feature_count)
        self.register_buffer("columns", torch.zeros(tree_count, 2**FOREST_DEPTH, dtype=torch.int32))
        self.register_buffer("thresholds", torch.zeros(tree_count, 2**FOREST_DEPTH))
        self.register_buffer("leaves", torch.zeros(tree_count, 2**FOREST_DEPTH, shape.classes))

    def _compute_logits(self, inputs: Tensor) -> Tensor:
        tree_offsets = torch.arange(len(self.columns), device=inputs.device) * 2**FOREST_DEPTH
        nodes = torch.ones_like(inputs[:, :1], dtype=torch.int64).expand(-1, len(tree_offsets))
        for _ in range(FOREST_DEPTH):
            values = inputs.gather(1, self.columns.flatten()[tree_offsets + nodes].long())
            nodes = 2 * nodes + (values > self.thresholds.flatten()[tree_offsets + nodes]).long()
        probabilities = self.leaves.flatten(end_dim=1)[tree_offsets + nodes - 2**FOREST_DEPTH].mean(dim=1)
        return (probabilities + FOREST_SMOOTHING).log()

    def _fit_classifier(self, inputs: Tensor, labels: Tensor, subjects: Tensor) -> None:
        forest = RandomForestClassifier(
            len(self.columns), max_depth=FOREST_DEPTH, class_weight="balanced", random_state=draw_seed()
        )
        forest.fit(inputs.numpy(), labels.numpy())
        columns, thresholds, leaves = (buffer.numpy() for buffer in (self.columns, self.thresholds, self.leaves))
        for tree_index, estimator in enumerate(forest.estimators_):
            tree = estimator.tree_
            # A leaf above the maximum depth is padded by making it both of its own children.
            children = np.stack([tree.children_left, tree.children_right], axis=1)
            children = np.where(children < 0, np.arange(len(children))[:, None], children)
            nodes = np.zeros(1, int)
            for _ in range(FOREST_DEPTH):
                level = slice(len(nodes), 2 * len(nodes))
                columns[tree_index, level] = tree.feature[nodes].clip(0)
                thresholds[tree_index, level] = tree.threshold[nodes]
                nodes = children[nodes].ravel()
            leaves[tree_index] = tree.value[nodes, 0]
