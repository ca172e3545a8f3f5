"""Export of a sample as AnnData, with the cell scores in `obs`."""

import io
from collections import Counter
from typing import Any

from cytoserve.data.cell_types import read_cell_types
from cytoserve.postprocessing.surrogate_gates.gates import format_population_name
from cytoserve.reports.case.samples import ReportSample
from cytoserve.reports.exports.columns import GATE_COLUMN, get_result_columns, read_original_events, sanitise_text
from cytoserve.reports.exports.fcs import read_source_keywords


def encode_h5ad(report_sample: ReportSample, model_description: str, keep_keywords: bool) -> bytes:
    """Return an h5ad file of the original values and the result columns.

    Cells are indexed by their row number in the source, because barcodes often start with the patient's ID. The
    source's text columns and FCS keywords are copied only if `keep_keywords` is True.
    """
    import anndata  # These imports take about 1 second.
    import h5py
    import pandas as pd

    def to_object_index(strings: Any) -> Any:
        """Replace NUL, which HDF5 strings forbid, and avoid pandas' `str` dtype, which anndata < 0.11 cannot read."""
        return pd.Index(strings, dtype=str).str.replace("\0", " ").astype(object)

    sample = report_sample.sample
    if stored_matrix := sample.get_stored_matrix():
        matrix, source_rows = stored_matrix
        row_index = pd.Index(source_rows)
        channels = sample.channels
    else:
        matrix, exported_channels = read_original_events(report_sample)
        row_index = pd.RangeIndex(len(sample))
        channels = [sample.channels[channel_index] for channel_index in exported_channels]

    text_columns = {}
    if keep_keywords:
        for name, read_column in sample.text_columns.items():
            # A slash in an HDF5 name creates a group, and anndata reserves `_index`.
            text_columns[sanitise_text(name.replace("/", " ")).lstrip("_.") or "unnamed"] = read_column()
    if (cell_type_column := report_sample.tube.panel.cell_type_column) is not None:
        text_columns["cell_type"] = read_cell_types(sample, cell_type_column)
    gate_names = ["none", *map(format_population_name, range(len(report_sample.populations)))]
    obs_columns = {name: pd.Categorical(to_object_index(values)) for name, values in text_columns.items()}
    obs_columns |= get_result_columns(report_sample)
    obs_columns[GATE_COLUMN] = pd.Categorical.from_codes(report_sample.population_numbers, gate_names)

    name_counts = Counter(channel.name for channel in channels)
    var_names = [
        channel.name if name_counts[channel.name] == 1 else f"{channel}-{number}"
        for number, channel in enumerate(channels, 1)
    ]
    detectors = to_object_index([channel.detector for channel in channels])
    metadata: dict[str, object] = {"model": sanitise_text(model_description), "threshold": report_sample.threshold}
    if keep_keywords and (keywords := read_source_keywords(sample)):
        metadata["keywords"] = pd.DataFrame({"keyword": list(keywords), "value": list(keywords.values())})
    annotated_data = anndata.AnnData(
        matrix,
        obs=pd.DataFrame(obs_columns, to_object_index(row_index)),
        var=pd.DataFrame({"detector": detectors}, to_object_index(var_names)),
        uns={"cytoserve": metadata},
    )
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        anndata.io.write_elem(file, "/", annotated_data)
    return buffer.getvalue()
