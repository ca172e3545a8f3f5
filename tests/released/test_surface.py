"""Programs written against the release keep working. tests/stored covers stored keys and tensor names."""

from pathlib import Path

from tests.released.surface import list_surface

REMOVED = ["code understated"]
"""CHANGELOG.md documents the upgrade step of each."""


def test_released_options_routes_settings_metrics_and_codes_still_exist():
    released_entries = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert {line.split()[0] for line in released_entries} == {
        "code",
        "command",
        "metric",
        "openapi",
        "setting",
        "variable",
    }
    assert sorted(released_entries - list_surface()) == REMOVED
