import io
import subprocess
import sys

from cytoserve.cli.output import print_message


def test_entry_point_imports_no_numerical_or_serving_library():
    script = (
        "import sys, cytoserve.cli.main; sys.exit(bool({'numpy', 'torch', 'mlflow', 'bentoml'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_character_outside_terminal_encoding_is_escaped(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", stdout)
    print_message("TCRδ")
    assert stdout.buffer.getvalue() == b"TCR\\u03b4\n"
