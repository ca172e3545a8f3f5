"""The `auto` variant: an ensemble weighted by inner cross-validation on the training subjects."""

from functools import partial

import numpy as np
import torch
from scipy.special import ndtri
from sklearn.metrics import roc_auc_score
from torch import Tensor

from cytoserve.models.baselines.combinations import Combinations
from cytoserve.models.baselines.ensemble import Ensemble, HeadFactory, Member
from cytoserve.models.baselines.set_networks import SetNetwork
from cytoserve.models.baselines.settings import AutoSettings, QuantileSettings, SetSettings
from cytoserve.models.baselines.summaries import GroupMeans, Means, Proportions, Quantiles, Summary
from cytoserve.models.card import Shape
from cytoserve.models.contract import Family, Fit
from cytoserve.models.findings import Findings, Table, Value
from cytoserve.models.nn.heads import ForestHead, RidgeHead
from cytoserve.models.subjects import split_by_subject
from cytoserve.models.training_set import TrainingSet

MAX_PANEL_MARKERS = 64
"""A panel with more features is treated as genes or an embedding, and is reduced to principal components."""
COMPONENT_COUNT = 30
LINEAGE_CLUSTER_COUNT = 6
COARSE_CLUSTER_COUNT = 16
FINE_CLUSTER_COUNT = 64
COMBINATION_COUNT = 8
RIDGE_FOCUS = 0.3
MAX_AUC = 0.995
WEIGHT_EXPONENT = 4
RARE_CELL_SETTINGS = SetSettings(top_share=0.005, shift=0.3, steps=50, learning_rate=0.03)
NO_FOLDS_NOTE = "A class has a single subject, so no classifier could be tested, and all have the same vote."


class AutoEnsemble(Ensemble):
    """Six or seven summaries, each with a ridge head and a focused ridge head. The quantiles also have a forest."""

    @staticmethod
    def build_members(shape: Shape, settings: AutoSettings) -> list[Member]:
        def build_member(summary: Summary, *extra_heads: HeadFactory) -> Member:
            head_factories: list[HeadFactory] = [RidgeHead, partial(RidgeHead, focus=RIDGE_FOCUS), *extra_heads]
            return Member(shape, summary, head_factories, visit_changes=True)

        component_count = COMPONENT_COUNT if shape.markers > MAX_PANEL_MARKERS else 0
        members = [
            build_member(Means(shape)),
            build_member(Quantiles(shape, QuantileSettings.levels), partial(ForestHead, tree_count=settings.trees)),
            build_member(GroupMeans(shape, LINEAGE_CLUSTER_COUNT, component_count)),
            build_member(Proportions(shape, COARSE_CLUSTER_COUNT)),
            build_member(Proportions(shape, FINE_CLUSTER_COUNT, allow_cell_types=False)),
        ]
        if component_count:
            members.append(build_member(Quantiles(shape, QuantileSettings.levels, component_count)))
        else:
            members.append(build_member(SetNetwork(shape, RARE_CELL_SETTINGS)))
            if shape.markers > 1:
                members.append(build_member(Combinations(shape, COMBINATION_COUNT)))
        return members


def fit_auto(data: TrainingSet, settings: AutoSettings) -> Fit:
    """Fit every member, and weight each classifier by its out-of-fold AUC.

        weight ∝ Φ⁻¹(AUC)⁴ / RMS(out-of-fold logits)

    Φ⁻¹(AUC) is proportional to the separation of the classes in standard deviations. The fourth power divides the
    weight among the classifiers near the best, so that the many near AUC 0.5 do not dilute them.
    """
    network = AutoEnsemble(data.shape, settings)
    all_cases = torch.arange(len(data.labels))
    folds = split_by_subject(data.labels.numpy(), data.subjects.numpy(), settings.inner_folds, 0)
    training_logits = []
    validation_logits = []
    for member in network.members:
        fit_summary = member.summary.prepare_fitter(data)
        out_of_fold = torch.zeros(len(member.heads), len(all_cases), data.shape.classes)
        for training, held_out in folds:
            cases = torch.from_numpy(training)
            out_of_fold[:, held_out] = member.fit_heads(fit_summary(cases), data, cases)[:, held_out]
        training_logits.append(member.fit_heads(fit_summary(all_cases), data, all_cases))
        validation_logits.append(out_of_fold if folds else training_logits[-1])

    logits = torch.cat(validation_logits)
    aucs = [_compute_macro_auc(head_logits, data.labels) if folds else 0.5 for head_logits in logits]
    raw_weights = ndtri(np.clip(aucs, 0.5, MAX_AUC)) ** WEIGHT_EXPONENT + 1e-9
    weight_fractions = torch.from_numpy(raw_weights / raw_weights.sum()).float()
    weights = weight_fractions / _compute_rms(logits)
    # This puts the ensembles of all outer folds on the same logit scale, however correlated their members are.
    weights /= _compute_rms(torch.tensordot(weights, logits, dims=1))
    weights_by_member = weights.split([len(member.heads) for member in network.members])
    for member, member_logits, member_weights in zip(network.members, training_logits, weights_by_member, strict=True):
        member.member_weights.copy_(member_weights)
        member.fit_score_weights(data, member_logits)
    findings = _build_findings(network, aucs, weight_fractions.tolist()) if folds else Findings([NO_FOLDS_NOTE])
    return Fit(network, findings.to_dict())


def _compute_rms(logits: Tensor) -> Tensor:
    """Return the root mean square of [..., cases, classes] over the last two dimensions, at least 0.01."""
    return logits.square().mean(dim=(-2, -1)).sqrt().clamp(min=1e-2)


def _compute_macro_auc(logits: Tensor, labels: Tensor) -> float:
    return float(np.mean([roc_auc_score(labels == label, scores) for label, scores in enumerate(logits.T)]))


def _build_findings(network: AutoEnsemble, aucs: list[float], weight_fractions: list[float]) -> Findings:
    names = [(member.summary.name, head.name) for member in network.members for head in member.heads]
    order = np.argsort(weight_fractions, kind="stable")[::-1]
    rows: list[list[Value]] = [[*names[index], weight_fractions[index], aucs[index]] for index in order]
    summary_name, head_name = names[order[0]]
    note = f"The largest vote, {weight_fractions[order[0]]:.0%}, goes to a {head_name} on {summary_name}."
    caption = "The highest of these AUCs is optimistically biased. The model's own metrics account for this selection."
    return Findings([note], tables=[Table("Votes", ["Summary", "Classifier", "Vote", "Inner AUC"], rows, caption)])


AUTO = Family(AutoSettings, AutoEnsemble, fit_auto)
