"""Serving a gene-expression model that uses cell types."""

import pyarrow as pa
import pytest

from cytoserve.data.limits import MAX_CHANNELS
from tests.support.commands import run_cli
from tests.support.h5ad_files import save_h5ad, simulate_counts


def test_cell_type_contributions_match_for_h5ad_and_arrow_uploads(start_server, tmp_path):
    cohort = simulate_counts()
    cohort_path = save_h5ad(cohort, tmp_path / "cohort.h5ad")
    options = ["--folds", 0, "--jobs", 1, "--set", "steps=20", "--set", "permutations_per_type=0"]
    command_result = run_cli("train", cohort_path, "--model", "mil-ha", "--name", "typed", *options)
    assert command_result.status == 0, command_result.stderr

    donor_data = cohort[cohort.obs.donor == "D1"].copy()
    # A whole transcriptome has more columns than the limit for a cytometer's file.
    columns = [*donor_data.var_names, *(f"UNSEEN{gene_index}" for gene_index in range(MAX_CHANNELS))]
    counts = donor_data.to_df().sparse.to_dense().reindex(columns=columns, fill_value=1)
    table = pa.Table.from_pandas(counts.assign(cell_type=donor_data.obs.cell_type), preserve_index=False)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)

    server = start_server()
    contributions = []
    for content in (save_h5ad(donor_data, tmp_path / "donor.h5ad").read_bytes(), sink.getvalue().to_pybytes()):
        response = server.post_prediction("typed", content)
        assert response.status_code == 200, response.text
        result = response.json()
        assert result["prediction"]["label"] == "disease"
        contributions += [
            detail["values"] for detail in result["details"] if detail["name"] == "cell_type_contributions"
        ]
    h5ad_contributions, arrow_contributions = contributions
    assert h5ad_contributions.keys() == {"T", "blast"}
    assert arrow_contributions == pytest.approx(h5ad_contributions, abs=1e-5)
