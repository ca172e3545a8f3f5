import pytest

from tests.support.commands import run_cli


def test_demo_detects_leukaemia_and_prints_next_steps(home):
    result = run_cli("demo")
    assert result.status == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["diagnosis", "cll", "cll"] in rows
    estimated_percent = next(row[2] for row in rows if row[:2] == ["burden", "4.00%"])
    assert float(estimated_percent.rstrip("%")) == pytest.approx(4, rel=0.1)
    assert "cytoserve train manifest.csv" in result.stdout
    assert 'id="call">cll<' in (home / "demo" / "new.report.html").read_text()
