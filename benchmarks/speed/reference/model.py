"""Reference prediction with flowio or pandas, numpy, and eager torch or GPyTorch, using the same weights.

It omits cytoserve's checks, importances, limits and intervals. A baseline model computes cell scores only on request.
"""

import io
import math
from collections.abc import Sequence
from typing import Any

import flowio
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cytoserve.models.card import ModelCard, TrainedModel, Tube, Weights
from cytoserve.models.contract import Network
from cytoserve.models.pooling import GroupPool, HistogramPool, JoinedPool, Pool
from cytoserve.models.variants import VARIANTS
from cytoserve.preprocessing.panel import Panel

GP_BATCH_SIZE = 8192
"""GPyTorch is twice as fast on batches that stay in cache as on an entire file."""


def read_compensated(content: bytes) -> np.ndarray:
    """Return the values of a file, [cells, markers], compensated if it is FCS."""
    buffer = io.BytesIO(content)
    if content.startswith(b"FCS"):
        fcs = flowio.FlowData(buffer)
        detector_count, *fields = fcs.text["spillover"].split(",")
        return fcs.as_array() @ np.linalg.inv(
            np.array(fields[int(detector_count) :], float).reshape(int(detector_count), -1)
        )
    if content.startswith(b"\x89HDF"):
        import anndata

        return anndata.read_h5ad(buffer).X
    import pandas as pd

    return {b"PAR1": pd.read_parquet, b"ARRO": pd.read_feather}.get(content[:4], pd.read_csv)(buffer).to_numpy()


def preprocess_file(content: bytes, panel: Panel) -> Tensor:
    events = read_compensated(content)
    transform = panel.transforms[0]
    if transform.kind == "logicle":
        from flowutils.transforms import logicle

        transformed_events = logicle(events, range(events.shape[1]), t=transform.parameter)
    else:
        transformed_events = np.arcsinh(events / transform.parameter)
    return torch.from_numpy((transformed_events - np.array(panel.means)) / np.array(panel.deviations)).float()


def apply_pool(pool: Pool, outputs: Tensor) -> Tensor:
    if isinstance(pool, JoinedPool):
        return torch.cat([apply_pool(part.pool, outputs[part.start :][: part.output_count]) for part in pool.parts])
    if isinstance(pool, GroupPool):
        terms = torch.cat([outputs[:-1], torch.ones_like(outputs[:1])])
        groups = outputs[-1].long()
        return torch.cat([torch.bincount(groups, row, pool.group_count) for row in terms]) / len(groups)
    if not isinstance(pool, HistogramPool):
        return outputs.mean(dim=1)
    if pool.statistic == "mean_above":
        counts = (math.ceil((1 - level) * outputs.shape[1]) for level in pool.levels)
        return torch.cat([outputs.topk(count, sorted=False).values.mean(dim=1) for count in counts])
    if outputs.is_cuda:
        return outputs.quantile(outputs.new_tensor(pool.levels), dim=1).flatten()
    return torch.from_numpy(np.quantile(outputs.numpy(), pool.levels, axis=1)).flatten().float()


class ReferenceModel:
    def __init__(self, model: TrainedModel, device: str = "cpu") -> None:
        self.card = model.card
        self._device = device
        pairs = zip(model.card.tubes, model.weights, strict=True)
        self._networks = [_build_reference_network(model.card, *pair, device) for pair in pairs]

    @torch.no_grad()
    def predict(self, contents: Sequence[bytes], include_scores: bool = False) -> dict[str, Any]:
        """Return the last class's probability and, optionally, the cell scores. `contents` has one file per tube."""
        logits = []
        scores = []
        for content, tube, network in zip(contents, self.card.tubes, self._networks, strict=True):
            events = preprocess_file(content, tube.panel).to(self._device).T
            if hasattr(network, "members") and not include_scores:
                pooled_features = torch.cat(
                    [apply_pool(member.summary.pool, member.summary(events)) for member in network.members]
                )
            else:
                outputs = network.cells(events)
                pooled_features = apply_pool(network.pool, outputs)
                scores.append(outputs[0])
            logits.append(
                network.head(
                    pooled_features[None, None], pooled_features.new_ones(1, 1), pooled_features.new_zeros(1, 0)
                )
            )
        probabilities = np.exp(self.card.calibration.compute_log_probabilities(torch.cat(logits).cpu().numpy()))
        result: dict[str, Any] = {"probability": float(probabilities[-1])}
        if include_scores:
            result["scores"] = torch.cat(scores).cpu().numpy()
        return result

    def predict_json(self, contents: Sequence[bytes], include_scores: bool = False) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in self.predict(contents, include_scores).items()}


def _build_reference_network(card: ModelCard, tube: Tube, weights: Weights, device: str) -> Network:
    """Restore the network, replacing cytoserve's cluster assignment and GP mean with library implementations."""
    family = VARIANTS[card.variant].family
    state = safetensors.torch.load(weights.safetensors)
    network = family.network.restore(tube.shape, family.settings(**card.settings), state).to(device).eval()
    for module in network.modules():
        if type(module).__name__ == "Grouping":
            module.forward = lambda cells, module=module: (
                torch.cdist(cells.T, module.centres).argmin(dim=1)[None].float()
            )
    if hasattr(network, "posterior"):
        from cytoserve.models.cytogpnet.network import VisitAttentionNetwork
        from cytoserve.models.cytogpnet.process import SparseProcess

        assert isinstance(network, VisitAttentionNetwork)
        assert callable(network.compute_values)  # Assigning to a method that does not exist would have no effect.
        process = SparseProcess.from_posterior(network.posterior).to(device).eval()
        batch_size = GP_BATCH_SIZE if device == "cpu" else 1 << 20
        network.compute_values = lambda latent: torch.cat(
            [process(latent_batch).mean for latent_batch in latent.T.split(batch_size)]
        )[None]
    return network
