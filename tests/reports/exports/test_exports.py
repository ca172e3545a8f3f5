"""Exports are read back with FlowKit, an independent reader that also validates Gating-ML against its XML schema."""

import io
from dataclasses import replace

import anndata
import flowio
import flowkit
import h5py
import numpy as np
import pytest

import cytoserve
from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.data.io.reading import read_sample
from cytoserve.data.sample import Channel
from cytoserve.data.simulation import CHANNELS, simulate_specimen
from cytoserve.reports.exports import export_sample
from tests.support import cohorts
from tests.support.commands import run_cli
from tests.support.reports.pages import score_sample
from tests.support.reports.unsafe_names import MARKERS, UNSAFE_HTML
from tests.support.serving import patient_names


def export_to_flowkit(report_sample, result, directory):
    """Return FlowKit's sample of the FCS export, and each event's population number from the Gating-ML export."""
    (directory / "scored.fcs").write_bytes(export_sample(report_sample, "fcs", result.model))
    (directory / "gates.xml").write_bytes(export_sample(report_sample, "gatingml", result.model))
    flowkit_sample = flowkit.Sample(str(directory / "scored.fcs"))
    gating_results = flowkit.parse_gating_xml(str(directory / "gates.xml")).gate_sample(flowkit_sample)
    numbers = range(1, len(report_sample.populations) + 1)
    return flowkit_sample, sum(number * gating_results.get_gate_membership(f"P{number}") for number in numbers)


@pytest.mark.parametrize("input_type", ["raw", "reordered", "compensated", "missing values"])
def test_flowkit_reads_same_events_scores_and_gate_membership(cll_predictor, tmp_path, input_type):
    specimen = simulate_specimen(np.random.default_rng(3), 20_000, 0.2)
    events = specimen.events.copy()
    channel_order = slice(None, None, -1 if input_type == "reordered" else 1)
    if input_type == "compensated":
        events[:, 3:-1] = events[:, 3:-1] @ np.linalg.inv(specimen.spillover.matrix)
    if input_type == "missing values":
        events[:200, 1:3] = np.nan
    content = write_fcs(np.ascontiguousarray(events[:, channel_order]), CHANNELS[channel_order], specimen.spillover)
    result, (report_sample,) = score_sample(cll_predictor, content, compensated=input_type == "compensated")
    flowkit_sample, population_numbers = export_to_flowkit(report_sample, result, tmp_path)
    *original_columns, scores, calls, is_scored, gate_numbers = flowkit_sample.get_events("raw").T
    assert flowkit_sample.version == "3.1"
    assert ("spillover" in flowkit_sample.metadata) == (input_type != "compensated")
    np.testing.assert_array_equal(np.transpose(original_columns), events[:, channel_order])
    np.testing.assert_array_equal(np.where(is_scored, scores, np.nan), result.cell_scores)
    np.testing.assert_array_equal(calls, result.cell_scores > float(flowkit_sample.metadata["cytoserve_threshold"]))
    np.testing.assert_array_equal(population_numbers, gate_numbers)
    assert (population_numbers > 0)[specimen.is_leukaemic].mean() > 0.8


def test_fcs_round_trip_preserves_scores_without_duplicating_channels(cll, cll_predictor):
    result, (report_sample,) = score_sample(cll_predictor, cll.with_name("S001.fcs"))
    second_result, (exported_sample,) = score_sample(cll_predictor, export_sample(report_sample, "fcs", result.model))
    np.testing.assert_allclose(second_result.cell_scores, result.cell_scores, atol=1e-5)
    assert read_sample(export_sample(exported_sample, "fcs", result.model)).channels == exported_sample.sample.channels


def test_exports_preserve_unsafe_names_and_cleanup(unsafe_sample_path, tmp_path):
    result, (report_sample,) = score_sample(cytoserve.load("unsafe-names"), unsafe_sample_path)
    result = replace(result, model=replace(result.model, name=UNSAFE_HTML + "\0"))
    flowkit_sample, population_numbers = export_to_flowkit(report_sample, result, tmp_path)
    assert population_numbers.any()
    assert not report_sample.scored_mask.all()
    np.testing.assert_array_equal(population_numbers, report_sample.population_numbers)
    assert flowkit_sample.pnn_labels[3] == MARKERS[3]
    np.testing.assert_array_equal(
        read_sample(tmp_path / "scored.fcs").read_channel(1), report_sample.sample.read_channel(1)
    )
    assert list(anndata.read_h5ad(io.BytesIO(export_sample(report_sample, "h5ad", result.model))).var_names) == MARKERS


def test_patient_keywords_are_exported_only_on_request(unsafe_sample_path):
    events = cohorts.simulate_cells(np.random.default_rng(0), 1000, 0.2)
    channels = [Channel(f"FL{index}", marker.replace("/", "")) for index, marker in enumerate(MARKERS)]
    sample = read_sample(patient_names.build_identifiable_fcs(events, channels), patient_names.PATIENT_NAME)
    sample = replace(sample, channels=cohorts.make_channels(MARKERS))
    result, (report_sample,) = score_sample(cytoserve.load("unsafe-names"), sample, id=patient_names.PATIENT_NAME)
    for format_name in ("fcs", "gatingml", "h5ad"):
        assert not patient_names.contains_patient_name(export_sample(report_sample, format_name, result.model))
    assert patient_names.contains_patient_name(export_sample(report_sample, "h5ad", result.model, keep_keywords=True))
    flow_data = flowio.FlowData(io.BytesIO(export_sample(report_sample, "fcs", result.model, keep_keywords=True)))
    assert flow_data.text["src"] == flow_data.text["patient name"] == patient_names.PATIENT_NAME
    assert flow_data.channel_count == 10


def test_gene_counts_export_as_h5ad_with_scores_but_not_as_fcs(gene_cohort_path, tmp_path):
    options = ["--manifest", gene_cohort_path, "--out", tmp_path, "--export", "h5ad,fcs"]
    command_result = run_cli("report", "report-genes", *options)
    assert command_result.status == 2
    assert "as h5ad" in command_result.stderr
    cohort_data = anndata.read_h5ad(gene_cohort_path)
    source_data = cohort_data[cohort_data.obs["sample_id"] == "run/1"]
    exported_data = anndata.read_h5ad(tmp_path / "run_1.scored.h5ad")
    assert (exported_data.X != source_data.X).nnz == 0
    assert list(exported_data.obs_names) == list(source_data.obs_names)
    assert [name for name in exported_data.obs if not name.startswith("cytoserve_")] == ["cell_type"]
    with h5py.File(tmp_path / "run_1.scored.h5ad") as file:
        encodings = {file[name].attrs["encoding-type"] for name in ("obs/_index", "var/_index", "var/detector")}
    assert encodings == {"string-array"}  # Every version of anndata reads this encoding.
    source_data.copy().write_h5ad(tmp_path / "source.h5ad")
    expected_scores = cytoserve.load("report-genes").predict(tmp_path / "source.h5ad").cell_scores
    np.testing.assert_allclose(exported_data.obs["cytoserve_score"], expected_scores, rtol=1e-5)


def test_fcs_export_ends_with_crc_field_after_data(cll_predictor):
    specimen = simulate_specimen(np.random.default_rng(3), 2000, 0.2)
    result, (report_sample,) = score_sample(cll_predictor, specimen.to_fcs())
    content = export_sample(report_sample, "fcs", result.model)
    assert content[int(flowio.FlowData(io.BytesIO(content)).text["enddata"]) + 1 :] == b"00000000"
