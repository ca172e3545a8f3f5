"""Encoding of a result as a JSON or Arrow response."""

import json

import numpy as np
import pyarrow as pa
import pydantic_core
from fastapi import Response

from cytoserve.engine.result import Result
from cytoserve.errors import LimitError

ARROW_STREAM = "application/vnd.apache.arrow.stream"
MAX_JSON_SCORES = 5_000_000


def build_json_response(result: Result, include_cells: bool) -> Response:
    """Return `result` as JSON, with the cell scores if `include_cells` is set.

    Raises:
        LimitError: The response would have more than `MAX_JSON_SCORES` cell scores.
    """
    if include_cells and sum(sample.events for sample in result.samples) > MAX_JSON_SCORES:
        raise LimitError(
            "too_large",
            f"A JSON response is limited to {MAX_JSON_SCORES:,} cell scores. Send `Accept: {ARROW_STREAM}`.",
        )
    return Response(pydantic_core.to_json(result.to_dict(include_cells)), media_type="application/json")


def build_arrow_response(result: Result) -> Response:
    """Return an Arrow stream with one row per event.

    The `sample` column indexes `result.samples`, and the schema metadata has the result as JSON under `result`.
    """
    batches = [
        pa.record_batch(sample.get_cell_columns() | {"sample": np.full(sample.events, sample_index, np.uint8)})
        for sample_index, sample in enumerate(result.samples)
    ]
    schema = batches[0].schema.with_metadata({"result": json.dumps(result.to_dict())})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema) as stream:
        for batch in batches:
            stream.write_batch(batch)
    return Response(memoryview(sink.getvalue()), media_type=ARROW_STREAM)
