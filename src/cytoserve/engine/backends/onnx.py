"""The CPU backend: one single-threaded ONNX Runtime call for each cache-sized block."""

from contextlib import nullcontext
from functools import cache
from importlib.resources import files

import numpy as np
import onnxruntime

from cytoserve.data.arrays import Floats, Namespace
from cytoserve.engine.threads import CPU_BLOCK_VALUES
from cytoserve.models.card import Weights
from cytoserve.parallel import get_thread_count


class OnnxBackend:
    """A `Backend` that runs a network's ONNX export."""

    def __init__(self, weights: Weights) -> None:
        self.arrays = Namespace(np, "cpu", _multiply_events)
        self.block_values = CPU_BLOCK_VALUES
        self.thread_count = get_thread_count()
        self._cells_session = _create_session(weights.cells_onnx)
        self._head_session = _create_session(weights.head_onnx)
        self._uncertainty_sessions = {name: _create_session(graph) for name, graph in weights.uncertainty_onnx.items()}

    def use_stream(self) -> nullcontext[None]:
        return nullcontext()

    def run_cells(self, cells: Floats) -> Floats:
        outputs: Floats = self._cells_session.run(None, {"cells": cells})[0]
        return outputs

    def run_uncertainty(self, function_name: str, cells: Floats) -> Floats:
        outputs: Floats = self._uncertainty_sessions[function_name].run(None, {"cells": cells})[0]
        return outputs

    def run_head(self, pooled: Floats, present: Floats, covariates: Floats) -> list[Floats]:
        inputs = {"pooled": pooled, "present": present, "covariates": covariates}
        return list(self._head_session.run(None, {name: value.astype(np.float32) for name, value in inputs.items()}))


def _create_session(graph: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


@cache
def _get_product_session() -> onnxruntime.InferenceSession:
    """Load a graph of one Gemm node, whose source text is in tests/engine/test_onnx_backend.py."""
    return _create_session((files(__package__) / "product.onnx").read_bytes())


def _multiply_events(weights: Floats, values: Floats) -> Floats:
    """Return `weights @ values`. An FCS file's events can be unaligned, and numpy would copy them before using BLAS."""
    inputs = {"weights": weights, "events": values.T}
    product: Floats = _get_product_session().run(None, inputs)[0] if values.flags.f_contiguous else weights @ values
    return product
