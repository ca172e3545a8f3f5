"""The machine's peak throughput, and the fraction of it that a prediction achieves."""

import timeit
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from cytoserve.engine.predictor import Predictor


@dataclass(frozen=True)
class HardwareLimits:
    """The peak rate of float32 matrix products, and the peak memory read bandwidth."""

    flops_per_second: float
    bytes_per_second: float

    @classmethod
    def measure(cls) -> HardwareLimits:
        """Measure both limits on all cores, using the faster of numpy and torch."""
        square_matrix = np.ones((2048, 2048), np.float32)
        large_matrix = np.ones((8192, 16384), np.float32)
        products = [
            lambda convert=convert: convert(square_matrix) @ convert(square_matrix)
            for convert in (np.asarray, torch.from_numpy)
        ]
        read_functions = [lambda: large_matrix @ large_matrix[0], torch.from_numpy(large_matrix).sum]
        product_seconds = min(min(timeit.repeat(function, number=1)) for function in products)
        read_seconds = min(min(timeit.repeat(function, number=1)) for function in read_functions)
        return cls(2 * len(square_matrix) ** 3 / product_seconds, large_matrix.nbytes / read_seconds)

    def __str__(self) -> str:
        gigaflops = self.flops_per_second / 1e9
        return f"{gigaflops:.0f} GFLOP/s in matrix products, and {self.bytes_per_second / 1e9:.0f} GB/s from memory"

    def format_utilisation(self, torch_predictor: Predictor, cell_count: int, seconds: float) -> list[str]:
        """Return the fraction of each limit, counting the compensation and cell function FLOPs and the file's bytes."""
        scorer = torch_predictor.tube_scorers[0]
        marker_count = scorer.tube.shape.markers
        with FlopCounterMode(display=False) as counter:
            scorer.backend.run_cells(torch.zeros(marker_count, 1))
        flop_count = cell_count * (counter.get_total_flops() + 2 * marker_count**2)
        return [
            f"{flop_count / seconds / self.flops_per_second:.0%}",
            f"{4 * marker_count * cell_count / seconds / self.bytes_per_second:.0%}",
        ]
