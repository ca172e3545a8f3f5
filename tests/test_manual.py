"""The manual's commands, examples and links are valid, and the API reference is up to date."""

import inspect
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer

import cytoserve
from cytoserve.cli.main import app
from cytoserve.data.simulation import simulate_specimen, write_cohort
from cytoserve.models.variants import VARIANTS
from cytoserve.serving.launcher import find_free_port, run_server
from tests.support import cohorts, manual
from tests.support.commands import run_cli

CLI = typer.main.get_command(app)
parametrize_pages = pytest.mark.parametrize(
    "page", manual.PAGES, ids=lambda page: str(page.relative_to(manual.PROJECT_ROOT))
)


def run_page_commands(page, training_options):
    """Run the commands of `page` on a free port, adding `training_options` to `train`. Return stdout by command."""
    port = find_free_port()
    outputs = {}
    with ExitStack() as servers:
        for program, *tokens in manual.extract_commands(page):
            tokens = [token.replace(":3000", f":{port}") for token in tokens]
            if program == "make":  # A real run would start this test suite recursively.
                subprocess.run(["make", "--dry-run", *tokens], cwd=manual.PROJECT_ROOT, check=True, capture_output=True)
            elif program == "curl":
                output = subprocess.check_output([program, "--noproxy", "*", *tokens], text=True)
                outputs.setdefault(program, output)
            elif tokens[-1] == "&":
                command = [sys.executable, "-m", program, *tokens[:-1], "--port", str(port)]
                servers.enter_context(run_server(command, os.environ, port))
            elif program != ".":
                assert program == "cytoserve"
                extra_options = training_options if tokens[0] == "train" else []
                result = run_cli(*tokens, *extra_options)
                assert result.status == 0, result.stderr
                outputs[tokens[0]] = result.stdout
    return outputs


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("new.fcs").write_bytes(simulate_specimen(np.random.default_rng(1), 1500, 0.3).to_fcs())
    return tmp_path


def test_readme_commands_produce_table_report_and_response(working_directory):
    write_cohort(working_directory, subject_count=8, cell_count=1500)
    Path("new-files").mkdir()
    shutil.copy("new.fcs", "new-files")
    response = json.loads(run_page_commands("README.md", ["--folds", 2, *cohorts.FAST_CSNN_OPTIONS])["curl"])
    assert response["prediction"]["label"] == "cll"
    assert pd.read_excel("results.xlsx")["case"].tolist() == ["new.fcs"]
    assert 'id="call">cll<' in Path("reports/new.report.html").read_text()
    assert cytoserve.load("mine").predict("new.fcs").to_dict()["prediction"] == response["prediction"]


def test_readme_python_example_trains_and_predicts(working_directory):
    write_cohort(working_directory, subject_count=8, cell_count=1500)
    (example,) = manual.extract_code_blocks("README.md", "python")
    exec(example, namespace := {})
    assert len(example.splitlines()) == 10
    predictions = namespace["predictions"]
    assert sorted(predictions["subject"]) == sorted(pd.read_csv("manifest.csv")["subject"])
    np.testing.assert_allclose(predictions["probability_cll"] + predictions["probability_healthy"], 1, atol=1e-6)
    assert namespace["result"].model.name == "baseline"
    assert namespace["result"].prediction.probabilities["cll"] > 0.5


def test_python_page_examples_run(working_directory, monkeypatch):
    # The page's model name is also used by other tests, so it needs a separate registry.
    monkeypatch.setenv("CYTOSERVE_HOME", str(working_directory / "home"))
    write_cohort(working_directory, subject_count=8, cell_count=1500)
    write_cohort(working_directory / "held-out", subject_count=6, cell_count=1500, seed=1)
    exec("".join(manual.extract_code_blocks("docs/python.md", "python")), namespace := {})
    assert namespace["promotion"].promoted
    assert Path("validation.html").is_file()
    assert cytoserve.load("aml").identity.version == namespace["training"].version


def test_api_reference_is_up_to_date():
    generator = runpy.run_path(str(manual.PROJECT_ROOT / "docs" / "generate_api.py"))
    page_text = generator["PAGE_PATH"].read_text(encoding="utf-8")
    assert page_text == generator["render_page"](), "Run `make docs`."
    assert all(f".{name}`\n" in page_text for name in cytoserve.__all__)


def test_getting_started_commands_produce_report_and_response(working_directory):
    page = "docs/getting-started.md"
    rng = np.random.default_rng(0)
    table = re.search(r"^\| Sample ID .*?\n\n", (manual.PROJECT_ROOT / page).read_text(), re.MULTILINE | re.DOTALL)[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in table.strip().splitlines())
    pd.DataFrame(rows, columns=header).to_excel("cohort.xlsx", index=False)
    Path("fcs").mkdir()
    for sample, _, label in rows:
        specimen = simulate_specimen(rng, 1500, 0.3 * (label == "CLL"))
        Path(f"fcs/2024-03-04 {sample} marrow.fcs").write_bytes(specimen.to_fcs())
    outputs = run_page_commands(page, ["--jobs", 1])
    assert "Registered marrow/1" in outputs["train"]
    assert json.loads(outputs["curl"])["prediction"]["label"] == "CLL"
    assert all('id="call">CLL<' in Path(name).read_text() for name in ("new.html", "served.html"))


def test_training_prints_no_library_warnings(working_directory):
    write_cohort(working_directory, subject_count=4, cell_count=1500)
    command = ["train", "manifest.csv", "--model", "means-lr", "--name", "quiet", "--folds", "0"]
    stderr = subprocess.run([sys.executable, "-m", "cytoserve", *command], check=True, capture_output=True).stderr
    assert not re.search(rb"leaked|Warning:.*deprecated", stderr)


def test_load_signature_is_inspectable():
    assert list(inspect.signature(cytoserve.load).parameters) == ["reference", "device"]


@parametrize_pages
def test_every_command_line_parses(page):
    variant_names = {*VARIANTS, "detectors", "all"}
    for tokens in (tokens for tokens in manual.extract_commands(page) if "cytoserve" in tokens[:2]):
        name, *arguments = (token for token in tokens[tokens.index("cytoserve") + 1 :] if token != "&")
        parameters = CLI.commands[name].make_context(name, arguments).params
        variants = parameters.get("models") or ("cohort" in parameters and parameters.get("model")) or "all"
        assert set(variants.split(",")) <= variant_names


@parametrize_pages
def test_inline_commands_use_existing_options(page):
    for name, *tokens in map(shlex.split, re.findall(r"`cytoserve (\w[^`]*)`", page.read_text())):
        options = {option for parameter in CLI.commands[name].params for option in parameter.opts}
        assert {token for token in tokens if token.startswith("--")} <= options


@parametrize_pages
def test_links_resolve_to_existing_files_and_headings(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert heading in {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}, target
