from importlib.resources import files

import numpy as np
import onnx
import pytest

from cytoserve.engine.backends.onnx import _multiply_events

PRODUCT_GRAPH_SOURCE = """
<ir_version: 10, opset_import: ["": 20]>
product (float[markers, channels] weights, float[cells, channels] events) => (float[markers, cells] unmixed) {
    unmixed = Gemm<transB = 1>(weights, events)
}
"""


def test_packaged_graph_equals_its_source():
    packaged_graph = onnx.load_from_string((files("cytoserve.engine.backends") / "product.onnx").read_bytes())
    assert packaged_graph == onnx.parser.parse_model(PRODUCT_GRAPH_SOURCE)


@pytest.mark.parametrize("byte_offset", range(4))
@pytest.mark.parametrize(("cell_count", "channel_count"), [(1, 1), (1, 5), (7, 1), (1001, 19)])
def test_product_matches_numpy_at_any_alignment(byte_offset, cell_count, channel_count):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(3, channel_count)).astype(np.float32)
    events = rng.normal(size=(cell_count, channel_count)).astype(np.float32)
    buffer = bytes(byte_offset) + events.tobytes()
    offset_events = np.frombuffer(buffer, np.float32, offset=byte_offset).reshape(events.shape)
    product = _multiply_events(np.asfortranarray(weights), offset_events.T)
    np.testing.assert_allclose(product, weights @ events.T, atol=1e-5)
