"""In-process invocation of the command line."""

import contextlib
import io
import json
from dataclasses import dataclass
from unittest import mock

import pytest

from cytoserve.cli.main import main


@dataclass
class CommandResult:
    """The exit status and the captured output of a command."""

    status: int
    stdout: str
    stderr: str

    @property
    def records(self):
        """The lines of `stdout`, each parsed as JSON."""
        return [json.loads(line) for line in self.stdout.splitlines()]


def run_cli(*arguments):
    """Run `cytoserve` with `arguments`, each converted to a string, and return its `CommandResult`."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with (
        mock.patch("sys.argv", ["cytoserve", *map(str, arguments)]),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    return CommandResult(exit_info.value.code, stdout.getvalue(), stderr.getvalue())
