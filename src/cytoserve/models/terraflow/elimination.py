"""Recursive marker elimination with the weighted lasso."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.utils.class_weight import compute_sample_weight

from cytoserve.data.arrays import Floats, Integers, Mask
from cytoserve.models.terraflow.design import MIN_DEVIATION, Design
from cytoserve.models.terraflow.phenotype_counts import PhenotypeCounts
from cytoserve.models.terraflow.settings import SearchSettings

CANDIDATE_COUNT = 200
"""The number of lasso features per contrast: the phenotypes with the highest |r| / penalty weight."""
MIN_AUC_FRACTION = 0.95

type Rankings = list[Integers]
"""For each contrast, phenotype indices by descending |r| / penalty weight."""


@dataclass(frozen=True)
class Elimination:
    """The result of marker elimination.

    Attributes:
        marker_order: Marker indices, from the last eliminated to the first. The panel of size n is the first n.
        aucs: The held-out AUC of the panels of size 1, 2 and so on.
        fold_orders: The `marker_order` of each fold.
    """

    marker_order: list[int]
    aucs: list[float]
    fold_orders: list[list[int]]

    def count_supporting_folds(self, panel_size: int) -> int:
        """Return the number of folds whose panel of `panel_size` includes `marker_order[panel_size - 1]`."""
        return sum(self.marker_order[panel_size - 1] in order[:panel_size] for order in self.fold_orders)

    @property
    def smallest_panel(self) -> list[int]:
        """The smallest panel whose AUC is at least `MIN_AUC_FRACTION` of the maximum."""
        return self.marker_order[: 1 + int(np.argmax(np.array(self.aucs) >= MIN_AUC_FRACTION * max(self.aucs)))]


@dataclass(frozen=True)
class _LassoFit:
    """The phenotypes with non-zero coefficients, the objective's value, and the logits, [contrasts, all cases]."""

    phenotypes: Integers
    objective: float
    logits: Floats


def eliminate_markers(
    counts: PhenotypeCounts, design: Design, settings: SearchSettings, seed: int
) -> Elimination | None:
    """Eliminate markers on all cases, and separately in each fold so that no AUC uses cases that selected its panel.

    Returns:
        None if elimination is disabled or the cohort cannot be split.
    """
    folds = design.split_folds(settings.elimination_folds, seed)
    if not folds:
        return None
    case_subsets = [*(training for training, _ in folds), np.arange(len(design.labels))]
    paths = []  # For each subset, the marker and the fit at panel sizes 1, 2 and so on.
    for cases, rankings in zip(case_subsets, _rank_phenotypes(counts, design, case_subsets, settings), strict=True):
        steps = _MarkerEliminator(counts, design, cases, settings).iterate_steps(rankings)
        paths.append(list(steps)[::-1])
    logits = np.zeros((counts.lattice.marker_count, len(design.contrasts), len(design.labels)))
    for (_, held_out), path in zip(folds, paths[:-1], strict=True):
        for size_index, (_, lasso) in enumerate(path):
            logits[size_index][:, held_out] = lasso.logits[:, held_out]
    evaluated_cases = np.concatenate([held_out for _, held_out in folds])
    in_class = design.labels[evaluated_cases, None] == design.contrasts
    aucs = [float(roc_auc_score(in_class, panel_logits[:, evaluated_cases].T)) for panel_logits in logits]
    *fold_orders, marker_order = ([marker for marker, _ in path] for path in paths)
    return Elimination(marker_order, aucs, fold_orders)


def _rank_phenotypes(
    counts: PhenotypeCounts, design: Design, case_subsets: list[Integers], settings: SearchSettings
) -> list[Rankings]:
    """Rank the phenotypes for all `case_subsets` in one pass, keeping the strongest sign pattern of each marker set."""
    lattice = counts.lattice
    designs = [design.select_cases(cases) for cases in case_subsets]
    shape = (len(case_subsets), len(design.contrasts), len(lattice.marker_sets))
    scores = np.zeros(shape, np.float32)
    best_phenotypes = np.zeros(shape, np.int32)
    for phenotypes, abundances in counts.iterate_blocks():
        sets, starts, set_indices = np.unique(phenotypes >> lattice.depth, return_index=True, return_inverse=True)
        correlations = [
            subset_design.compute_correlations(abundances[:, cases]).T
            for subset_design, cases in zip(designs, case_subsets, strict=True)
        ]
        strengths = np.abs(correlations)
        max_strengths = np.maximum.reduceat(strengths, starts, axis=-1)
        scores[..., sets] = max_strengths / _compute_penalty_weights(lattice.get_lengths(phenotypes[starts]), settings)
        is_strongest = strengths == max_strengths[..., set_indices]
        best_phenotypes[..., sets] = np.maximum.reduceat(np.where(is_strongest, phenotypes, 0), starts, axis=-1)
    subset_rankings: list[Rankings] = []
    for subset_phenotypes, subset_scores in zip(best_phenotypes, scores, strict=True):
        ranked_phenotypes = np.take_along_axis(subset_phenotypes, np.argsort(-subset_scores), axis=-1)
        # Index 0 marks a marker set that has no searched phenotype.
        subset_rankings.append([ranking[ranking > 0] for ranking in ranked_phenotypes])
    return subset_rankings


def _compute_penalty_weights(lengths: Integers, settings: SearchSettings) -> Floats:
    """Return w_K = 1 + length_penalty · (K - 1) for phenotypes of K markers."""
    return 1 + settings.length_penalty * (lengths - 1.0)


class _MarkerEliminator:
    """Runs one elimination, fitted on the cases with the indices `cases`."""

    def __init__(self, counts: PhenotypeCounts, design: Design, cases: Integers, settings: SearchSettings) -> None:
        self._counts = counts
        self._lattice = counts.lattice
        self._cases = cases
        self._settings = settings
        self._class_masks = design.labels[cases] == design.contrasts[:, None]

    def iterate_steps(self, rankings: Rankings) -> Iterator[tuple[int, _LassoFit]]:
        """Yield the next marker to eliminate and the lasso before its removal, starting from the full panel."""
        remaining_markers = list(range(self._lattice.marker_count))
        while remaining_markers:
            lasso = self._fit_lasso(rankings)
            marker = self._select_marker(remaining_markers, lasso, rankings)
            yield marker, lasso
            remaining_markers.remove(marker)
            rankings = self._exclude_marker(marker, rankings)

    def _select_marker(self, remaining: list[int], lasso: _LassoFit, rankings: Rankings) -> int:
        """Return the marker whose removal increases the objective least."""
        # Removing an unused marker cannot increase it, so no refit is needed. Ties go to the rarest among candidates.
        if unused_markers := sorted(set(remaining) - set(self._lattice.get_markers(lasso.phenotypes).flat)):
            candidates = np.concatenate([ranking[:CANDIDATE_COUNT] for ranking in rankings])
            candidate_markers = self._lattice.get_markers(candidates)
            return unused_markers[int(np.argmin([(candidate_markers == marker).sum() for marker in unused_markers]))]
        objectives = [self._fit_lasso(self._exclude_marker(marker, rankings)).objective for marker in remaining]
        return remaining[int(np.argmin(objectives))]

    def _exclude_marker(self, marker: int, rankings: Rankings) -> Rankings:
        return [ranking[(self._lattice.get_markers(ranking) != marker).all(axis=1)] for ranking in rankings]

    def _fit_lasso(self, rankings: Rankings) -> _LassoFit:
        fits = [
            self._fit_contrast(ranking[:CANDIDATE_COUNT], in_class)
            for ranking, in_class in zip(rankings, self._class_masks, strict=True)
        ]
        return _LassoFit(
            phenotypes=np.concatenate([fit.phenotypes for fit in fits]),
            objective=sum(fit.objective for fit in fits),
            logits=np.concatenate([fit.logits for fit in fits]),
        )

    def _fit_contrast(self, phenotypes: Integers, in_class: Mask) -> _LassoFit:
        """Minimise the class-balanced mean cross-entropy + lasso_penalty · Σ w_K |coefficient|."""
        if not len(phenotypes):
            return _LassoFit(phenotypes, np.log(2), np.zeros((1, self._counts.sample_count)))
        cases = self._cases
        penalty = self._settings.lasso_penalty
        abundances = self._counts.compute_abundances(phenotypes).T
        deviations = np.maximum(abundances[cases].std(axis=0), MIN_DEVIATION)
        features = (abundances - abundances[cases].mean(axis=0)) / deviations
        # Dividing a feature by w_K is equivalent to multiplying its penalty by w_K.
        features = features / _compute_penalty_weights(self._lattice.get_lengths(phenotypes), self._settings)
        case_weights = compute_sample_weight("balanced", in_class)
        model = LogisticRegression(alpha=penalty * len(cases), l1_ratio=1, tol=1e-3)
        coefficients = model.fit(features[cases], in_class, case_weights).coef_[0]
        logits = features @ coefficients + model.intercept_
        loss = np.mean(case_weights * np.logaddexp(0, np.where(in_class, -logits[cases], logits[cases])))
        objective = float(loss + penalty * np.abs(coefficients).sum())
        return _LassoFit(phenotypes[coefficients != 0], objective, logits[None])
