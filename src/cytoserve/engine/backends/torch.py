"""The torch backend, which serves on a GPU and scores held-out cases during training."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cytoserve.data.arrays import Floats, Namespace
from cytoserve.engine.threads import CPU_BLOCK_VALUES
from cytoserve.models.card import ModelSpec, TubeSpec, Weights
from cytoserve.models.contract import Network
from cytoserve.models.variants import find_variant
from cytoserve.parallel import get_thread_count

GPU_BLOCK_VALUES = 1 << 22
MAX_CONCURRENT_GPU_BLOCKS = 8


class TorchBackend:
    """A `Backend` that runs the torch module itself."""

    def __init__(self, network: Network, device: str = "cpu") -> None:
        self.arrays = Namespace(torch, device)
        self.block_values = CPU_BLOCK_VALUES if device == "cpu" else GPU_BLOCK_VALUES
        self.thread_count = 1 if device == "cpu" else min(MAX_CONCURRENT_GPU_BLOCKS, get_thread_count())
        self._network = network.to(device).eval().requires_grad_(False)

    @classmethod
    def from_weights(cls, spec: ModelSpec, tube: TubeSpec, weights: Weights, device: str) -> TorchBackend:
        """Restore one tube's network from its safetensors."""
        family = find_variant(spec.variant).get_family(tube.shape)
        state = safetensors.torch.load(weights.safetensors)
        return cls(family.network.restore(tube.shape, family.settings(**spec.settings), state), device)

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        if self.arrays.device == "cpu":
            yield
            return
        stream = _get_stream(threading.get_ident(), self.arrays.device)
        stream.wait_stream(torch.cuda.default_stream(self.arrays.device))  # The weights were copied on that stream.
        with torch.cuda.stream(stream):
            yield

    def run_cells(self, cells: Tensor) -> Tensor:
        return self._network.cells(cells)

    def run_uncertainty(self, function_name: str, cells: Tensor) -> Tensor:
        return self._network.uncertainty()[function_name](cells)

    def run_head(self, pooled: Floats, present: Floats, covariates: Floats) -> list[Floats]:
        inputs = [self.arrays.to_device(values.astype(np.float32)) for values in (pooled, present, covariates)]
        details = self._network.details(*inputs)
        outputs = [self._network.head(*inputs), *(details[name] for name in sorted(details))]
        return [self.arrays.to_numpy(output) for output in outputs]


@lru_cache(maxsize=256)
def _get_stream(thread_id: int, device: str) -> torch.cuda.Stream:
    """Return the same stream for each call from a thread, since torch reuses freed memory only within a stream."""
    return torch.cuda.Stream(device)
