import pytest

from cytoserve.cli.output import print_result


@pytest.mark.parametrize(
    ("label", "status", "expected_text"),
    [
        ("healthy", "not_detected", "not detected (healthy with probability 0.900)"),
        ("indeterminate", "not_detected", "indeterminate (healthy with probability 0.900)"),
        ("healthy", "uncalibrated", "healthy (probability 0.900)"),
        ("healthy", None, "healthy (probability 0.900)"),
    ],
)
def test_printed_label_matches_report(capsys, label, status, expected_text):
    burden = dict.fromkeys(["fraction", "cells", "denominator", "lob", "lod", "lloq"], 0)
    burden |= {"status": status, "interval": (0, 0), "reference": "cohort"}
    probabilities = {"healthy": 0.9, "aml": 0.1}
    print_result(
        {
            "case": "a",
            "model": {"name": "aml", "version": 1},
            "prediction": {"label": label, "probabilities": probabilities, "calibrated": True, "interval": None},
            "burden": burden if status else None,
            "samples": [],
            "missing_visits": [],
            "marker_importances": {},
            "quality": {"flags": []},
        }
    )
    assert capsys.readouterr().out.startswith(f"a: {expected_text}, by aml/1")
