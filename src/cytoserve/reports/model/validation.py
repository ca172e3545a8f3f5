"""The HTML page and the figures of an analytical validation. Neither names a file or a subject."""

import datetime
import io

import numpy as np
from matplotlib.figure import Figure

from cytoserve.evaluation.validation.report import ValidationReport
from cytoserve.reports.rendering import encode_png_data_uri, render_template


def render_validation_report(model_name: str, variant_name: str, report: ValidationReport) -> str:
    """Render `report` as a self-contained HTML page, dated today."""
    return render_template(
        "validation.html",
        model_name=model_name,
        variant_name=variant_name,
        report=report,
        figure_uri=encode_png_data_uri(_render_figure(report)) if report.dilutions else None,
        date=datetime.date.today(),
    )


def _render_figure(report: ValidationReport) -> bytes:
    """Return a PNG of the dilution series and, if `report` has an agreement, the Deming and Bland-Altman plots."""
    figure = Figure(figsize=(12, 4), dpi=110, layout="constrained")
    dilution_axes = figure.add_subplot(
        131, title="Dilution series", xlabel="Spiked burden, %", ylabel="Mean measured burden, %"
    )
    spiked_percents = 100 * np.array([level.burden for level in report.dilutions])
    dilution_axes.loglog(spiked_percents, spiked_percents, ":", color="grey")
    dilution_axes.loglog(spiked_percents, spiked_percents * [level.recovery for level in report.dilutions], "o-")
    if agreement := report.agreement:
        lab_percents, model_percents = 100 * np.transpose(agreement.pairs)
        x_limits = np.array([lab_percents.min(), lab_percents.max()])
        deming_axes = figure.add_subplot(
            132, title="Deming regression", xlabel="Laboratory burden, %", ylabel="Model burden, %"
        )
        deming_axes.loglog(x_limits, x_limits, ":", color="grey")
        deming_axes.loglog(lab_percents, model_percents, "o", alpha=0.6)
        deming_axes.loglog(x_limits, 100 * 10**agreement.intercept.value * (x_limits / 100) ** agreement.slope.value)
        ratio_axes = figure.add_subplot(
            133, title="Bland-Altman", xlabel="Geometric mean, %", ylabel="Model / laboratory"
        )
        ratio_axes.semilogx(np.sqrt(lab_percents * model_percents), model_percents / lab_percents, "o", alpha=0.6)
        ratio_axes.axhline(agreement.ratio.value, linestyle="-", color="C1")
        for agreement_limit in (agreement.ratio.low, agreement.ratio.high):
            ratio_axes.axhline(agreement_limit, linestyle="--", color="C1")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
