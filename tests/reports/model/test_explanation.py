from dataclasses import replace
from pathlib import Path
from typing import get_args, get_type_hints

import matplotlib.image
import mlflow
import pytest

import cytoserve
from cytoserve.models.findings import Curves, Findings, HeatMap, Table
from cytoserve.preprocessing.compensation import Compensation
from cytoserve.registry.client import Registry
from cytoserve.reports.model.page import render_model_report
from tests.support.commands import run_cli
from tests.support.reports.pages import extract_text, parse_html
from tests.support.reports.unsafe_names import LABEL, MARKERS

INVALID_MATHTEXT = r"$\nonsense{$"
FINDINGS = Findings(
    notes=["A note."],
    facts={"exploratory": True, "panel": ["CD4"]},
    tables=[Table("Gates", ["gate", "cells", "p", "kept", "other"], [["CD4+", 12345, 0.012345, True, None]], "Why.")],
    heat_maps=[
        HeatMap(
            "../Map", [INVALID_MATHTEXT, "b"], ["x", "y"], [[0.0, 1.0], [-1.0, 0.5]], "fraction", {"r": [0.5, -0.5]}
        )
    ],
    curves=[Curves("Curve", "size", "AUC", [1.0, 2.0], {INVALID_MATHTEXT: [0.5, 0.9], "_b": [0.6, 0.7]})],
)


@pytest.fixture
def patched_findings(cll, monkeypatch):
    """Make the registry return the model `cll` with `FINDINGS` in its tube."""
    registry = Registry()
    model = registry.fetch_model(registry.resolve_version("cll"))
    tubes = [replace(model.card.tubes[0], name="M1", findings=FINDINGS.to_dict())]
    patched_model = replace(model, card=replace(model.card, tubes=tubes))
    monkeypatch.setattr(Registry, "fetch_model", lambda *_: patched_model)


def test_explain_prints_metrics_and_importances_without_findings(cll):
    (record,) = run_cli("explain", "cll/1", "--json").records
    output_rows = [line.split() for line in run_cli("explain", "cll/1").stdout.splitlines()]
    assert (record["variant"], record["classes"]) == ("csnn-reg", ["healthy", "cll"])
    assert ["auc", *(f"{record['metrics'][key]:.3g}" for key in ("auc", "auc_low", "auc_high"))] in output_rows
    assert all([marker, f"{value:.3g}"] in output_rows for marker, value in record["marker_importances"].items())


@pytest.mark.usefixtures("patched_findings")
def test_findings_are_printed_and_round_trip_through_json():
    assert run_cli("explain", "cll", "--json").records[0]["tubes"] == [{"tube": "M1", **FINDINGS.to_dict()}]
    output_rows = [line.split() for line in run_cli("explain", "cll").stdout.splitlines()]
    assert ["A", "note."] in output_rows
    assert ["CD4+", "12345", "0.0123", "yes"] in output_rows


@pytest.mark.usefixtures("patched_findings")
def test_figures_are_written_with_special_characters_in_labels(tmp_path):
    (record,) = run_cli("explain", "cll", "--json", "--out", tmp_path / "new").records
    paths = sorted((tmp_path / "new").iterdir())
    assert [path.name for path in paths] == ["01-marker-importances.png", "02-tube-m1-map.png", "03-tube-m1-curve.png"]
    assert record["figures"] == list(map(str, paths))
    assert all(matplotlib.image.imread(path).std() > 0.05 for path in paths)


def test_unwritable_directory_and_unknown_model_are_rejected(cll):
    for arguments, expected_code in [(["cll", "--out", cll], "cannot_write"), (["nobody"], "model_not_found")]:
        command_result = run_cli("explain", *arguments, "--json")
        assert command_result.status == 2
        assert command_result.records[0]["error"]["code"] == expected_code


def test_model_page_is_logged_without_subject_or_file_names(two_tubes):
    client = Registry().client
    run = client.get_run(client.get_model_version("tubes", "1").run_id)
    html = Path(mlflow.artifacts.download_artifacts(f"{run.info.artifact_uri}/model.html")).read_bytes()
    assert b"Zebedee" not in html
    assert "12 cases of 12 subjects" in extract_text(html)
    assert all(
        heading in extract_text(html) for heading in ("Tube A: Gates", "Tube B: Panel", "Cross-validation", "K-means")
    )


def test_explain_escapes_names_in_html_and_outputs_gates_as_json(unsafe_sample_path, tmp_path):
    (record,) = run_cli("explain", "unsafe-names", "--html", tmp_path / "model.html", "--json").records
    html = (tmp_path / "model.html").read_bytes()
    assert not parse_html(html).xpath("//img | //script | //b")
    assert all(name in extract_text(html) for name in (*MARKERS, LABEL))
    assert record["gates"][0]["populations"][0]["bounds"][0]["marker"] in MARKERS[3:5]
    assert record["gates"][0]["threshold"] == cytoserve.load("unsafe-names").card.tubes[0].gating.threshold


def test_gate_json_has_released_keys(unsafe_sample_path):
    (gates,) = run_cli("explain", "unsafe-names", "--json").records[0]["gates"]
    assert list(gates) == [
        "threshold",
        "per_cell",
        "reference_share",
        "populations",
        "agreements",
        "fitted",
        "held_out",
        "clusters",
        "samples",
    ]
    assert list(gates["populations"][0]["bounds"][0]) == ["marker", "low", "high"]
    assert list(gates["fitted"]) == ["precision", "recall"]
    assert list(gates["clusters"]) == ["clusters", "specific", "agreement"]
    assert list(gates["samples"][0]) == ["label", "high", "populations", "specific_clusters"]


@pytest.mark.usefixtures("patched_findings")
def test_model_page_includes_findings(tmp_path):
    assert run_cli("explain", "cll/1", "--html", tmp_path / "model.html").status == 0
    html = (tmp_path / "model.html").read_bytes()
    assert "A note." in extract_text(html)
    assert "CD4+ 12345 0.0123 yes" in extract_text(html)
    assert parse_html(html).xpath("//img/@alt") == ["Tube M1: ../Map", "Tube M1: Curve"]


@pytest.mark.parametrize("rule", get_args(get_type_hints(Compensation)["rule"]))
def test_model_page_describes_every_compensation_rule(cll_predictor, rule):
    tube = cll_predictor.card.tubes[0]
    tube = replace(tube, panel=replace(tube.panel, compensation=Compensation(rule)))
    assert "Compensation: " in extract_text(render_model_report(replace(cll_predictor.card, tubes=[tube]), "cll"))
