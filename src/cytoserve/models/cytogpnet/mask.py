"""The marker mask: for a subset of cells, the probability that each marker is kept under a sparsity penalty."""

import math

import numpy as np
import torch
from torch import Tensor

from cytoserve.errors import InputError, format_option, prefix_errors
from cytoserve.models.cytogpnet.batches import Batch, sort_rows_by_value
from cytoserve.models.cytogpnet.network import VisitAttentionNetwork
from cytoserve.models.cytogpnet.settings import AutoencoderSettings
from cytoserve.models.cytogpnet.trajectory import centre_summaries
from cytoserve.models.optimising import balanced_loss, minimise
from cytoserve.models.training_set import BLOCK_CELLS, TrainingSet
from cytoserve.preprocessing.gates import Gate

TEMPERATURE = 0.5
"""The temperature of the continuous relaxation of the Bernoulli mask."""
LEARNING_RATE = 0.15


class MaskFitter:
    """Fits marker masks to a trained network, whose parameters it freezes."""

    def __init__(self, network: VisitAttentionNetwork, data: TrainingSet, settings: AutoencoderSettings) -> None:
        self._network = network.requires_grad_(False)
        self._data = data
        self._settings = settings
        scores = [network.score_cells(block.T)[0] for block in data.cells.split(BLOCK_CELLS)]
        self._row_order = sort_rows_by_value(data, torch.cat(scores))

    def fit_keep_probabilities(self, is_masked: Tensor) -> list[float]:
        """Return the P, one per marker, that minimises E loss(x · mask) + λ Σ P, for mask ~ Bernoulli(P).

        Cells are standardised, so masking sets a marker to its mean. The summaries are centred again after masking,
        because a marker that shifts all cases equally does not discriminate between them.

        Args:
            is_masked: [cells], True for the cells to which the mask applies.
        """
        network, data, settings = self._network, self._data, self._settings
        marker_count = data.shape.markers
        head = network.classifier
        log_odds = torch.zeros(marker_count, requires_grad=True)
        penalty = settings.mask_penalty / math.sqrt(marker_count)

        def compute_loss(_: int) -> Tensor:
            batch = Batch.from_random_cases(data, settings.batch_cases, settings.batch_cells, self._row_order)
            dropout_mask = 1 - ((log_odds + torch.rand(marker_count).logit(1e-6)) / TEMPERATURE).sigmoid()
            cells = batch.cells[:marker_count] * (1 - is_masked[batch.rows, None] * dropout_mask).T
            summaries = batch.compute_summaries(network.attention_coefficients, network.score_cells(cells))[0]
            presence_mask = batch.present
            features = head.compute_features(centre_summaries(summaries, presence_mask), presence_mask)
            logits = head.compute_logits(features, data.covariates[batch.cases])
            return balanced_loss(logits, data.labels[batch.cases]) + penalty * log_odds.sigmoid().sum()

        minimise(compute_loss, [log_odds], settings.mask_steps, LEARNING_RATE)
        return log_odds.detach().sigmoid().tolist()


def select_cells(data: TrainingSet, expression: str) -> Tensor:
    """Return a Boolean mask, [cells], for one entry of the setting `mask_cells`.

    Args:
        data: The training set.
        expression: A cell type, or gates in the files' units joined by `&`.

    Raises:
        InputError: `expression` is invalid, names an unknown marker, or selects no cells.
    """
    type_names = data.panel.cell_types
    with prefix_errors(f"mask_cells={expression}"):
        if expression in type_names:
            return data.cells[:, -1] == type_names.index(expression)
        if not set(expression) & set("<>"):
            if type_names:
                remedy = f"The cell types are {', '.join(type_names)}."
            else:
                remedy = f"To use cell types, name their column with {format_option('cell_type')}."
            raise InputError("bad_setting", f"expected a cell type or a gate such as CD4>1000. {remedy}")
        gate_masks = [_apply_gate(data, Gate.parse(gate_text)) for gate_text in expression.split("&")]
        is_selected = torch.stack(gate_masks).all(dim=0)
        if not is_selected.any():
            raise InputError("bad_setting", "no training cell passes the gates. Give the limits in the files' units.")
        return is_selected


def _apply_gate(data: TrainingSet, gate: Gate) -> Tensor:
    panel = data.panel
    matches = [index for index, marker in enumerate(panel.markers) if marker.matches_name(gate.marker)]
    if not matches:
        raise InputError("bad_setting", f"{gate.marker} is not a marker of the model. Use one that every tube has.")
    marker_index = matches[0]

    def standardise_limit(limit: float | None) -> float | None:
        if limit is None:
            return None
        transformed_limit = panel.transforms[marker_index](np.array([limit]))[0]
        standardised_limit: float = (transformed_limit - panel.means[marker_index]) / panel.deviations[marker_index]
        return standardised_limit

    standardised_gate = Gate(gate.marker, standardise_limit(gate.lower_bound), standardise_limit(gate.upper_bound))
    return torch.as_tensor(standardised_gate.compute_mask(data.cells[:, marker_index].numpy(force=True)))
