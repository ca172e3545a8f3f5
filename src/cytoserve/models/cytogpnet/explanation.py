"""The findings of a cytoGPNet model: marker masks, and batch effects by layer."""

from collections.abc import Mapping

import torch
from scipy.stats import kruskal
from torch import Tensor

from cytoserve.models.contract import Fit
from cytoserve.models.cytogpnet.mask import MaskFitter
from cytoserve.models.cytogpnet.network import ProcessNetwork, VisitAttentionNetwork, compute_attention
from cytoserve.models.cytogpnet.settings import MAX_PANEL_MARKERS, AutoencoderSettings
from cytoserve.models.findings import Findings, HeatMap, Table, Value
from cytoserve.models.training_set import TrainingSet

MAX_REPORTED_GENES = 50
ALL_CELLS = "all cells"
ALL_VISITS = "all visits"
IMPORTANCE_NOTE = (
    "A marker's importance is the probability that a fitted mask keeps it, when each kept marker is penalised. It "
    "describes the model on its training cases, and is not a significance test. Of several redundant markers, the "
    "mask may keep only one."
)


def explain_network(
    network: VisitAttentionNetwork, data: TrainingSet, settings: AutoencoderSettings, subsets: Mapping[str, Tensor]
) -> Fit:
    """Fit a marker mask for each subset of cells at each visit, and return `network` with findings and importances.

    Args:
        network: The trained network.
        data: The training set.
        settings: The variant's settings.
        subsets: Boolean masks, [cells], by name, in addition to the subset of all cells.
    """
    mask_fitter = MaskFitter(network, data, settings)
    all_cells = torch.ones(len(data.cells), dtype=torch.bool)
    visit_masks = {ALL_VISITS: all_cells}
    if data.shape.visits > 1:
        cell_visits = data.sample_visit[data.cell_samples]
        visit_masks |= {f"visit {name}": cell_visits == index for index, name in enumerate(data.visit_names)}
    columns = list(visit_masks)
    marker_names = data.panel.names
    tables = []
    heat_maps = []
    importances: dict[str, float] = {}
    for subset_name, in_subset in [(ALL_CELLS, all_cells), *subsets.items()]:
        by_visit = [mask_fitter.fit_keep_probabilities(in_subset & in_visit) for in_visit in visit_masks.values()]
        probabilities = torch.tensor(by_visit).T
        marker_order = probabilities[:, 0].argsort(descending=True, stable=True)
        if len(marker_names) > MAX_PANEL_MARKERS:
            marker_order = marker_order[:MAX_REPORTED_GENES]
        by_marker = {marker_names[index]: probabilities[index].tolist() for index in marker_order}
        if not importances:
            importances = {marker: values[0] for marker, values in by_marker.items()}
            if len(columns) == 1:
                continue  # The table would duplicate the card's marker importances.
        title = f"Marker mask in {subset_name}"
        caption = f"{int(in_subset.sum()):,} training cells. Each column masks those at its visits, and no other cells."
        rows = [[marker, *values] for marker, values in by_marker.items()]
        tables.append(Table(title, ["marker", *columns], rows, caption))
        heat_maps.append(HeatMap(title, list(by_marker), columns, list(by_marker.values()), "chance of being kept"))
    if batch_table := _build_batch_effect_table(network, data):
        tables.append(batch_table)
    findings = Findings([IMPORTANCE_NOTE], tables=tables, heat_maps=heat_maps)
    return Fit(network, findings.to_dict(), importances=importances)


@torch.no_grad()
def _build_batch_effect_table(network: VisitAttentionNetwork, data: TrainingSet) -> Table | None:
    """Run a Kruskal-Wallis test between batches on each layer's sample means. Return None for under two batches."""
    batches = sorted({batch for batch in data.sample_batches if batch is not None})
    if len(batches) < 2:
        return None
    activations = []
    for sample, visit in zip(data.get_samples(), data.sample_visit, strict=True):
        cells = sample.T[: data.shape.markers]
        latent = network.encode_cells(cells)
        values = network.compute_values(latent)
        weights = compute_attention(network.attention_coefficients[visit], values)
        activations.append([cells.mean(), latent.mean(), values.mean(), (weights * values).sum() / weights.sum()])
    batch_masks = [torch.tensor([name == batch for name in data.sample_batches]) for batch in batches]
    layers = ["input", "autoencoder", "process" if isinstance(network, ProcessNetwork) else "readout", "attention"]
    rows: list[list[Value]] = []
    for layer, sample_means in zip(layers, torch.tensor(activations).T, strict=True):
        groups = [sample_means[in_batch] for in_batch in batch_masks]
        is_constant = len(torch.cat(groups).unique()) == 1
        statistic, p_value = (0, 1) if is_constant else kruskal(*(group.tolist() for group in groups))
        rows.append([layer, float(statistic), float(p_value)])
    caption = (
        f"Kruskal-Wallis tests between {len(batches)} batches, of each training sample's mean activation. A small p at "
        "the last layer means that the prediction depends on the batch, or that the batches differ in their classes."
    )
    return Table("Batch effects by layer", ["layer", "H", "p"], rows, caption)
