"""Export of a sample and its cell scores in the formats that laboratory software reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from cytoserve.engine.result import ModelIdentity
from cytoserve.errors import InputError, prefix_errors
from cytoserve.reports.case.samples import ReportSample
from cytoserve.reports.exports.fcs import encode_fcs
from cytoserve.reports.exports.gatingml import encode_gatingml
from cytoserve.reports.exports.h5ad import encode_h5ad

type FormatName = Literal["fcs", "gatingml", "h5ad"]


@dataclass(frozen=True)
class ExportFormat:
    """A file format for exports.

    Attributes:
        suffix: The file name's suffix, without the leading dot.
        media_type: The HTTP content type.
        encode: A function of the scored sample, the model's description and `keep_keywords` that returns the file.
    """

    suffix: str
    media_type: str
    encode: Callable[[ReportSample, str, bool], bytes]


EXPORT_FORMATS: dict[str, ExportFormat] = {
    "fcs": ExportFormat("scored.fcs", "application/vnd.isac.fcs", encode_fcs),
    "gatingml": ExportFormat("gates.xml", "application/xml", lambda sample, model, _: encode_gatingml(sample, model)),
    "h5ad": ExportFormat("scored.h5ad", "application/x-hdf5", encode_h5ad),
}


def list_supported_formats(report_sample: ReportSample) -> list[str]:
    """Return the names of the formats in which `report_sample` can be exported."""
    return [
        format_name for format_name in EXPORT_FORMATS if _get_unsupported_reason(report_sample, format_name) is None
    ]


def export_sample(
    report_sample: ReportSample, format_name: str, model: ModelIdentity, keep_keywords: bool = False
) -> bytes:
    """Return the content of the export file of `report_sample`.

    Args:
        report_sample: The sample and its cell scores.
        format_name: A key of `EXPORT_FORMATS`.
        model: The model that scored the sample, which is recorded in the file.
        keep_keywords: Whether to copy the source's FCS keywords and text columns, which can identify the patient.

    Raises:
        InputError: `cannot_export` if the format does not support the sample or the model.
    """
    with prefix_errors(report_sample.sample.name):
        if reason := _get_unsupported_reason(report_sample, format_name):
            raise InputError("cannot_export", reason)
        model_description = f"{model.name}/{model.version} ({model.variant})"
        return EXPORT_FORMATS[format_name].encode(report_sample, model_description, keep_keywords)


def _get_unsupported_reason(report_sample: ReportSample, format_name: str) -> str | None:
    is_expression_data = report_sample.sample.is_feature_matrix or report_sample.tube.panel.expression.counts
    if format_name != "h5ad" and is_expression_data:
        return f"The {format_name} format does not support h5ad input or gene counts. Export the sample as h5ad."
    if format_name == "gatingml" and not report_sample.populations:
        return "The model has no surrogate gates. Export the sample as fcs, and gate on the cytoserve_score channel."
    return None
