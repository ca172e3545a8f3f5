"""Training of the four attention variants."""

from functools import partial

import torch
from torch import Tensor

from cytoserve.models.attribution import AttentionAttribution
from cytoserve.models.contract import Family, Fit
from cytoserve.models.mil.bags import BagSampler, match_sample_sizes
from cytoserve.models.mil.explanation import build_findings
from cytoserve.models.mil.network import CellAttentionNetwork, MeanPoolingNetwork, MilNetwork, TypeAttentionNetwork
from cytoserve.models.mil.settings import MilSettings
from cytoserve.models.optimising import balanced_loss, draw_seed, minimise
from cytoserve.models.training_set import BLOCK_CELLS, TrainingSet


def fit_mil(network_class: type[MilNetwork], data: TrainingSet, settings: MilSettings) -> Fit:
    """Assign cells to types, train a `network_class` on the class-balanced cross-entropy, and explain a final fit."""
    network = network_class(data.shape, settings)
    if settings.equal_cells:
        data = match_sample_sizes(data)
        network.median_cell_count.fill_(data.sizes.median())
    type_names = network.grouping.fit(data)
    cell_types = torch.cat([network.grouping(block.T)[0].long() for block in data.cells.split(BLOCK_CELLS)])
    sampler = BagSampler(data, data.cells[:, : data.shape.markers], cell_types, network)
    cases = torch.arange(len(data.labels))
    generator = torch.Generator(cases.device).manual_seed(draw_seed())

    def compute_loss(_: int) -> Tensor:
        bag = sampler.draw_training_bag(cases, settings.batch_cells, settings.type_dropout, generator)
        attention, type_logits = bag.compute_type_attention(network)
        logits = network.compute_class_logits(attention, type_logits, data.covariates[bag.cases])
        return balanced_loss(logits, data.labels[bag.cases])

    minimise(compute_loss, network.parameters(), settings.steps, settings.learning_rate, settings.weight_decay)
    findings = {}
    if data.final:
        # The permutation test's refits are small, and run in CPU threads.
        with torch.device("cpu"):
            findings = build_findings(network.cpu(), data.to("cpu"), cell_types.cpu(), type_names, settings).to_dict()
    detail_names = {
        AttentionAttribution.ATTENTION_DETAIL: type_names,
        AttentionAttribution.BASELINE_DETAIL: [str(index) for index in range(network.logit_count)],
    }
    return Fit(network, findings, detail_names)


def _define_family(network_class: type[MilNetwork]) -> Family[MilSettings]:
    return Family(MilSettings, network_class, partial(fit_mil, network_class))


MIL_HA = _define_family(MilNetwork)
MIL_CTA = _define_family(TypeAttentionNetwork)
MIL_CELL = _define_family(CellAttentionNetwork)
MIL_MEAN = _define_family(MeanPoolingNetwork)
