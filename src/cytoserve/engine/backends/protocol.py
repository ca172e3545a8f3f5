"""The interface of a runtime for one tube's network."""

from contextlib import AbstractContextManager
from typing import Protocol

from cytoserve.data.arrays import Array, Floats, Namespace


class Backend(Protocol):
    """Runs one tube's network.

    Attributes:
        arrays: The array namespace and device of the cell functions' inputs and outputs.
        block_values: The number of cells times markers in one block.
        thread_count: The number of blocks that are processed concurrently.
    """

    arrays: Namespace
    block_values: int
    thread_count: int

    def use_stream(self) -> AbstractContextManager[None]:
        """Select the calling thread's CUDA stream, so that one block's copy overlaps another's computation."""

    def run_cells(self, cells: Array) -> Array:
        """Run `Network.cells` on the device: [inputs, cells] to [outputs, cells]."""

    def run_uncertainty(self, function_name: str, cells: Array) -> Array:
        """Run one of the network's uncertainty functions on the device."""

    def run_head(self, pooled: Floats, present: Floats, covariates: Floats) -> list[Floats]:
        """Return the logits of `Network.head`, followed by the detail tables in the order of their names."""
