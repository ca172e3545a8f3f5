"""Splits a case's calibrated logit exactly among its cell types and cells. See `AttentionAttribution`."""

from dataclasses import dataclass

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.engine.result import Detail
from cytoserve.engine.scoring import ScoredCase
from cytoserve.engine.slots import Slot
from cytoserve.models.card import ModelSpec
from cytoserve.postprocessing.calibration.parameters import Calibration


@dataclass(frozen=True)
class CellScores:
    """A case's reported cell scores, by slot and in file order, and its reported detail tables."""

    scores: dict[Slot, Floats]
    details: list[Detail]


def attribute_logit(spec: ModelSpec, calibration: Calibration, case: ScoredCase, class_index: int) -> CellScores:
    """Return each cell's contribution to the logit or, if the model declares no attribution, the networks' cell scores.

    The quantity that is split is the positive class's log odds or, with more than two classes, the logit of
    `class_index`. The contributions and the reported baseline add up to it.
    """
    tables = {(detail.name, detail.tube): detail.values for detail in case.details}
    is_binary = len(spec.classes) == 2
    logit_index = 0 if is_binary else class_index
    baseline = calibration.biases[1] - calibration.biases[0] if is_binary else calibration.biases[class_index]
    cell_total = 0.0
    details, contributions = case.details, {}
    for slot, sample in case.samples.items():
        tube, terms = spec.tubes[slot.tube], sample.attention_terms
        if tube.attribution is None or terms is None:
            return CellScores({slot: sample.scores for slot, sample in case.samples.items()}, case.details)
        tube_weight = calibration.weights[slot.tube]
        type_attention = tables[tube.attribution.ATTENTION_DETAIL, tube.name]
        type_sums = sample.pooled.reshape(-1, len(type_attention))
        type_factors = tube_weight * np.array(list(type_attention.values())) / np.maximum(type_sums[-2], 1e-300)
        cell_factors = (type_factors / sample.scored_count).astype(np.float32).take(terms.cell_types)
        contributions[slot] = terms.values[logit_index] * cell_factors
        by_type = {"cell_type_contributions": type_factors * type_sums[logit_index], "cell_type_shares": type_sums[-1]}
        details = [detail for detail in details if detail.name != tube.attribution.BASELINE_DETAIL] + [
            Detail(name, tube.name, dict(zip(type_attention, values.tolist(), strict=True)))
            for name, values in by_type.items()
        ]
        cell_total += float(type_factors @ type_sums[logit_index])
        baseline += tube_weight * list(tables[tube.attribution.BASELINE_DETAIL, tube.name].values())[logit_index]
    return CellScores(contributions, [*details, Detail("logit", None, {"cells": cell_total, "baseline": baseline})])
