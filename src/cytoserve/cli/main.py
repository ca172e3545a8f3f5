"""The `cytoserve` command, and the only place where an error becomes an exit status."""

import atexit
import gc
import json
import shlex
import sys

import typer

from cytoserve.cli.commands.check import check, inspect
from cytoserve.cli.commands.demo import demo
from cytoserve.cli.commands.explain import explain
from cytoserve.cli.commands.predict import predict, report
from cytoserve.cli.commands.registry import history, models, promote, rollback
from cytoserve.cli.commands.serve import serve, ui
from cytoserve.cli.commands.train import compare, robustness, train
from cytoserve.cli.commands.validate import validate
from cytoserve.cli.output import print_error
from cytoserve.errors import CytoserveError, InputError, Interface, UnavailableError, use_interface

TRAINING_PACKAGES = {
    "torch",
    "gpytorch",
    "safetensors",
    "sklearn",
    "matplotlib",
    "onnx",
    "onnxscript",
    "optuna",
    "yaml",
}
COMMANDS = (
    demo, inspect, check, train, compare, robustness, validate, predict, report, explain,
    models, promote, rollback, history, serve, ui,
)  # fmt: skip

app = typer.Typer(
    help="Train, register and serve interpretable models for cytometry and single-cell cohorts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in COMMANDS:
    app.command()(command)


def main() -> None:
    """Run the command in `sys.argv`. The exit status is 2 for invalid input, and 1 for any other failure."""
    # Full collections over the libraries' million objects would take a quarter of the start-up and most of the exit.
    gc.set_threshold(2000, 10, 1000)
    atexit.register(_skip_final_collection)
    try:
        _run_app()
    except CytoserveError as error:
        if "--json" in sys.argv:
            print(json.dumps(error.to_dict()))
        print_error(error)
        sys.exit(2 if isinstance(error, InputError) else 1)


def _run_app() -> None:
    try:
        with use_interface(Interface.CLI):
            app()
    except ModuleNotFoundError as error:
        if error.name not in TRAINING_PACKAGES:
            raise
        message = f"this needs {error.name}, which comes with the extra `train`. Run: {_get_install_command()}"
        raise UnavailableError("not_installed", message) from None


def _skip_final_collection() -> None:
    if "torch" not in sys.modules:  # Triton would print a report of every leaked object.
        gc.freeze()


def _get_install_command() -> str:
    """Name the package only if it is installed, since pip would otherwise fetch an index's package of that name."""
    from importlib import metadata

    is_installed = any(metadata.distributions(name="cytoserve"))
    return shlex.join([sys.executable, "-m", "pip", "install", "cytoserve[train]" if is_installed else ".[train]"])
