"""An array namespace over numpy and torch, so that preprocessing and pooling have one implementation."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = Any
"""A numpy array or a torch tensor, depending on the `Namespace` in use."""

type Floats = NDArray[np.floating[Any]]
type Integers = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Namespace:
    """An array library and a device.

    Attributes:
        xp: The `numpy` or `torch` module.
        device: The device's name, such as `cpu` or `cuda`.
        product: The matrix product used for compensation, which a backend can replace with a faster one.
    """

    xp: ModuleType
    device: str
    product: Callable[[Array, Array], Array] = operator.matmul

    def to_device(self, values: NDArray[Any]) -> Array:
        """Return `values` on the device. numpy returns the same array, and torch returns a copy."""
        if self.xp is np:
            return values
        if values.flags.f_contiguous and not values.flags.c_contiguous:
            return self.to_device(values.T).T  # Converting to C order would take several times as long as the copy.
        # torch cannot share a mapped file's memory. A copy from pinned memory overlaps with the GPU's other work.
        dtype = self.xp.from_numpy(np.empty(0, values.dtype)).dtype
        staging_buffer = self.xp.empty(values.shape, dtype=dtype, pin_memory=self.device != "cpu")
        staging_buffer.numpy()[...] = values
        return staging_buffer.to(self.device, non_blocking=True)

    def make_contiguous(self, values: Array) -> Array:
        """Return `values` in C order, copying only if necessary."""
        return np.ascontiguousarray(values) if self.xp is np else values.contiguous()

    def to_numpy(self, values: Array) -> NDArray[Any]:
        """Return `values` as a numpy array in host memory."""
        return np.asarray(self.xp.asarray(values, device="cpu"))


NUMPY = Namespace(np, "cpu")
