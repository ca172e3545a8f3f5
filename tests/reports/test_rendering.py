import dataclasses
from types import SimpleNamespace

import jinja2
import pytest

from cytoserve.evaluation.validation.report import ClassRate, Estimate, ValidationReport
from cytoserve.reports.model.validation import render_validation_report


@pytest.mark.parametrize("attribute", ["flagged", "limit_of_blank"], ids=["printed", "compared with none"])
def test_missing_template_attribute_raises(attribute):
    estimate = Estimate(0.9, 0.8, 1.0)
    report = ValidationReport(10, 10, 0, [ClassRate("Sensitivity", 9, 0, 10, 10, estimate)], estimate)
    fields = {field.name: getattr(report, field.name) for field in dataclasses.fields(report)}
    assert "Sensitivity" in render_validation_report("cll/1", "csnn-reg", SimpleNamespace(**fields))
    del fields[attribute]
    with pytest.raises(jinja2.UndefinedError, match=attribute):
        render_validation_report("cll/1", "csnn-reg", SimpleNamespace(**fields))
