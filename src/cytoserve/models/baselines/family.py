"""The baseline families, each an ensemble of one summary and one classifier."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cytoserve.models.baselines.ensemble import Ensemble, Member
from cytoserve.models.baselines.set_networks import SetNetwork
from cytoserve.models.baselines.settings import (
    DeepCellCnnSettings,
    DeepSetSettings,
    ForestSettings,
    LogisticSettings,
    ProportionSettings,
    QuantileSettings,
    SetSettings,
)
from cytoserve.models.baselines.summaries import Means, Proportions, Quantiles, Summary
from cytoserve.models.card import Shape
from cytoserve.models.contract import Family, Fit
from cytoserve.models.nn.heads import ForestHead, Head, LinearHead
from cytoserve.models.training_set import TrainingSet


def _build_logistic_head(settings: LogisticSettings, shape: Shape, feature_count: int) -> Head:
    return LinearHead(shape, feature_count, settings.freedom)


def _build_lasso_head(settings: LogisticSettings, shape: Shape, feature_count: int) -> Head:
    return LinearHead(shape, feature_count, settings.freedom, lasso=True)


def _build_forest_head(settings: ForestSettings, shape: Shape, feature_count: int) -> Head:
    return ForestHead(shape, feature_count, settings.trees)


def _define_baseline(
    settings_class: type,
    build_summary: Callable[[Shape, Any], Summary],
    build_head: Callable[[Any, Shape, int], Head] = _build_logistic_head,
) -> Family[Any]:
    class Baseline(Ensemble):
        @staticmethod
        def build_members(shape: Shape, settings: Any) -> list[Member]:
            return [Member(shape, build_summary(shape, settings), [partial(build_head, settings)])]

    def fit_baseline(data: TrainingSet, settings: Any) -> Fit:
        network = Baseline(data.shape, settings)
        (member,) = network.members
        cases = torch.arange(len(data.labels))
        fit_summary = member.summary.prepare_fitter(data)
        member.fit_score_weights(data, member.fit_heads(fit_summary(cases), data, cases))
        return Fit(network)

    return Family(settings_class, Baseline, fit_baseline)


MEANS_LR = _define_baseline(LogisticSettings, lambda shape, _: Means(shape))
MEANS_RF = _define_baseline(ForestSettings, lambda shape, _: Means(shape), _build_forest_head)
QUANTILES_LR = _define_baseline(QuantileSettings, lambda shape, settings: Quantiles(shape, settings.levels))
PROPORTIONS = _define_baseline(
    ProportionSettings, lambda shape, settings: Proportions(shape, settings.clusters), _build_lasso_head
)
CELLCNN = _define_baseline(SetSettings, SetNetwork)
DEEP_CELLCNN = _define_baseline(DeepCellCnnSettings, SetNetwork)
DEEP_SET = _define_baseline(DeepSetSettings, SetNetwork)
