"""Installation tests of HEAD, by each supported method, in new virtual environments: `python -m benchmarks.installs`.

It requires CYTOSERVE_DATA, a package index, 6 GB of temporary space and about 10 minutes. Any failure stops it.
"""

import json
import os
import shlex
import subprocess
import tempfile
import venv
from pathlib import Path

from benchmarks.measuring import get_data_directory, print_header, print_row
from cytoserve.serving.launcher import find_free_port, run_server
from tests.support.results import assert_json_close

PROJECT_ROOT = Path(__file__).parents[1]
CASE_ID = "patient07"
TUBES = ("M1", "M2")
PYFUNC_SCRIPT = """
import json, sys, mlflow, pandas
from pathlib import Path
case, *files = sys.argv[2:]
rows = [{"sample": Path(file).read_bytes(), "tube": Path(file).stem[-2:], "case": case} for file in files]
print(json.dumps(mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.DataFrame(rows))[0]))
"""


class Environment:
    """A virtual environment that is isolated from the checkout, except for the versions in constraints.txt."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.bin_directory = directory / "venv" / "bin"
        venv.create(directory / "venv", with_pip=True)
        excluded_prefixes = ("PYTHON", "CYTOSERVE_", "MLFLOW_")
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
        self.variables |= {"PIP_CONSTRAINT": str(PROJECT_ROOT / "constraints.txt"), "PIP_COMPILE": "0"}
        self.variables |= {"PIP_PREFER_BINARY": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}

    def run_program(self, program: str, *arguments: object, expected_status: int = 0, **variables: str) -> str:
        """Run `program`, assert its exit status, and return stdout, or stderr if `expected_status` is not 0."""
        command = [self.bin_directory / program, *map(str, arguments)]
        process = subprocess.run(
            command, cwd=self.directory, env=self.variables | variables, capture_output=True, text=True
        )
        assert process.returncode == expected_status, f"{command}\n{process.stdout}\n{process.stderr}"
        return process.stderr if expected_status else process.stdout

    def has_package(self, package: str) -> bool:
        return any(self.directory.glob(f"venv/lib/*/site-packages/{package}"))


def check_training(environment: Environment, cohort_directory: Path) -> str:
    assert 'id="call">cll<' in _generate_demo_report(environment)
    command = ["train", cohort_directory / "manifest.csv", "--model", "means-lr", "--name", "aml", "--json"]
    auc = json.loads(environment.run_program("cytoserve", *command))["metrics"]["auc"]
    assert auc > 0.8, auc
    return f"The demo finds the leukaemia, and means-lr has AUC {auc:.2f} on {cohort_directory.name}"


def _generate_demo_report(environment: Environment) -> str:
    environment.run_program("cytoserve", "demo")
    return (environment.directory / ".cytoserve/demo/new.report.html").read_text()


def request_prediction(environment: Environment, home_directory: Path, files: dict[str, Path]) -> dict:
    port = find_free_port()
    variables = environment.variables | {"CYTOSERVE_HOME": str(home_directory)}
    command = [str(environment.bin_directory / "cytoserve"), "serve", "--port", str(port)]
    request = {"params": {"model": "aml", "case": CASE_ID}, "files": {tube: files[tube].read_bytes() for tube in files}}
    with run_server(command, variables, port, working_directory=environment.directory) as client:
        assert 'id="call"' in client.post("/v1/report", **request).raise_for_status().text
        return client.post("/v1/predict", **request).raise_for_status().json()


def main(work_directory: Path) -> None:
    cohort_directory = get_data_directory() / "aml-marrow"
    clone_directory = work_directory / "clone"
    files = {tube: cohort_directory / f"{CASE_ID}_{tube}.fcs" for tube in TUBES}
    subprocess.run(["git", "clone", "--quiet", PROJECT_ROOT, clone_directory], check=True)
    print_header("Install", "Outcome")

    wheel_environment = Environment(work_directory / "wheel")
    wheel_environment.run_program("pip", "wheel", "--no-deps", "--wheel-dir", work_directory, clone_directory)
    wheel_environment.run_program("pip", "install", f"{next(work_directory.glob('cytoserve-*.whl'))}[train]")
    print_row("A wheel, with `train`", check_training(wheel_environment, cohort_directory))
    home_directory = wheel_environment.directory / ".cytoserve"
    json_lines = wheel_environment.run_program(
        "cytoserve", "predict", "aml", "--manifest", cohort_directory / "manifest.csv", "--json"
    )
    (expected,) = (result for result in map(json.loads, json_lines.splitlines()) if result["case"] == CASE_ID)

    git_environment = Environment(work_directory / "git")
    git_environment.run_program("pip", "install", f"git+{clone_directory.as_uri()}")
    assert not git_environment.has_package("torch")
    assert_json_close(request_prediction(git_environment, home_directory, files), expected, 1e-6)
    print_row("A git URL, with no extra", "It has no torch, and serves the same result and a report")
    error_output = git_environment.run_program(
        "cytoserve", "train", cohort_directory / "manifest.csv", "--name", "aml", expected_status=1
    )
    git_environment.run_program(*shlex.split(error_output.partition("Run: ")[2]))
    print_row("The same, after the command that `train` suggests", check_training(git_environment, cohort_directory))

    requirements_environment = Environment(work_directory / "requirements")
    (model_directory,) = (
        path.parents[2] for path in home_directory.glob("mlruns/**/tube2.head.onnx")
    )  # Only `aml` has two tubes.
    requirements_environment.run_program("pip", "install", "--requirement", model_directory / "requirements.txt")
    assert not requirements_environment.has_package("cytoserve") and not requirements_environment.has_package("torch")
    assert_json_close(
        json.loads(
            requirements_environment.run_program(
                "python", "-c", PYFUNC_SCRIPT, model_directory, CASE_ID, *files.values()
            )
        ),
        expected,
        1e-6,
    )
    print_row("A logged model's requirements alone", "`mlflow.pyfunc` gives the same result")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
