"""The findings of an attention model: the importance of each cell type, and of each marker within it."""

import torch
from torch import Tensor

from cytoserve.models.findings import Findings, HeatMap, Table, Value
from cytoserve.models.mil.bags import BagSampler
from cytoserve.models.mil.importance import compute_type_importances, run_permutation_test
from cytoserve.models.mil.network import MilNetwork
from cytoserve.models.mil.settings import MilSettings
from cytoserve.models.training_set import TrainingSet

FALSE_DISCOVERY_RATE = 0.05
MAX_HEAT_MAP_MARKERS = 25
CELLS_PER_TYPE = 16


def build_findings(
    network: MilNetwork, data: TrainingSet, cell_types: Tensor, type_names: list[str], settings: MilSettings
) -> Findings:
    """Rank and test the cell types, and attribute each type's importance to markers.

    Args:
        network: The trained network.
        data: The training set.
        cell_types: [cells] of indices into `type_names`.
        type_names: The name of each type or cluster.
        settings: The variant's settings.
    """
    sampler = BagSampler(data, data.cells[:, : data.shape.markers], cell_types, network)
    with torch.no_grad():
        attention, type_logits = sampler.get_full_bag(torch.arange(len(data.labels))).compute_type_attention(network)
    importances = compute_type_importances(attention[:, None] * type_logits, data.labels, data.shape.classes)
    p_values, adjusted_p_values = run_permutation_test(network, data, cell_types, settings)
    is_tested = len(adjusted_p_values) > 0
    fractions = torch.bincount(cell_types, minlength=len(type_names)) / len(cell_types)
    type_order = importances.argsort(descending=True, stable=True).tolist()

    columns = {"Importance": importances, "Mean attention": attention.mean(dim=0), "Share of cells": fractions}
    caption = (
        "Importance is how much more a type adds to a class's logit in that class's training cases than in the others."
    )
    critical_types = []
    if is_tested:
        columns |= {"p": p_values, "Adjusted p": adjusted_p_values}
        refit_count = settings.permutations_per_type * len(type_names)
        caption += f" The p-values are from {refit_count} refits on shuffled labels."
        critical_types = [type_names[index] for index in type_order if adjusted_p_values[index] <= FALSE_DISCOVERY_RATE]
        summary = f"Critical cell types: {', '.join(critical_types)}" if critical_types else "No cell type is critical"
        notes = [f"{summary}, at a false discovery rate of {FALSE_DISCOVERY_RATE:.0%}."]
    else:
        notes = ["The permutation test was not run, so the importances may not be significant."]
    if not network.grouping.uses_cell_types:
        notes.append("The cell types are clusters, named by their markers.")
    rows: list[list[Value]] = [
        [type_names[index], *(float(column[index]) for column in columns.values())] for index in type_order
    ]

    effects = _compute_marker_effects(network, data, sampler)
    top_markers = effects.abs().amax(dim=0).argsort(descending=True)[:MAX_HEAT_MAP_MARKERS]
    heat_map = HeatMap(
        title="Markers by cell type",
        rows=[type_names[index] for index in type_order],
        columns=[data.panel.names[index] for index in top_markers.tolist()],
        values=effects[type_order][:, top_markers].tolist(),
        unit="part of the type's importance",
        bars={"Importance": importances[type_order].tolist()},
    )
    return Findings(
        notes=notes,
        facts={"critical_cell_types": critical_types, "tested": is_tested},
        tables=[Table("Cell types", ["Cell type", *columns], rows, caption)],
        heat_maps=[heat_map],
    )


def _compute_marker_effects(network: MilNetwork, data: TrainingSet, sampler: BagSampler) -> Tensor:
    """Attribute the total importance to [types, markers] by gradient times input."""
    type_count = network.grouping.group_count
    bag = sampler.draw_stratified_bag(torch.arange(len(data.labels)), CELLS_PER_TYPE, torch.Generator().manual_seed(0))
    cells = bag.cells.requires_grad_()
    attention, type_logits = bag.compute_type_attention(network)
    total_importance = compute_type_importances(attention[:, None] * type_logits, data.labels, data.shape.classes).sum()
    (gradient,) = torch.autograd.grad(total_importance, cells)
    return torch.zeros(type_count, cells.shape[1]).index_add(0, bag.strata % type_count, gradient * cells.detach())
