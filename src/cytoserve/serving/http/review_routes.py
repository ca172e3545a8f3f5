"""The routes for case review: the HTML report, the exports and the review page."""

from dataclasses import replace
from typing import Annotated

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import Field

from cytoserve.data.case import Case, CaseSample
from cytoserve.data.manifest.visits import order_visits
from cytoserve.data.memory import reserve_memory
from cytoserve.engine.predictor import Predictor
from cytoserve.errors import InputError, LimitError
from cytoserve.reports.case.page import render_case_report
from cytoserve.reports.case.samples import ReportSample, build_report_samples
from cytoserve.reports.case.time_course import Visit
from cytoserve.reports.exports import EXPORT_FORMATS, FormatName, export_sample
from cytoserve.reports.rendering import render_template
from cytoserve.serving.audit import summarize_result
from cytoserve.serving.http.openapi import CASE_OPERATION, describe_case_responses
from cytoserve.serving.http.pipeline import PredictedCase, handle_case_request
from cytoserve.serving.http.schemas import CaseQuery

MAX_EXPORTED_VALUES = 1 << 27
"""512 MiB as float32."""
BYTES_PER_EXPORTED_VALUE = 12
"""An export is built in memory, with three float32 copies of each value."""
NOSNIFF_HEADER = {"X-Content-Type-Options": "nosniff"}


class ExportQuery(CaseQuery):
    """The query parameters of POST /v1/export."""

    format: FormatName
    sample: int | None = Field(None, ge=1, description="The 1-based index of the sample, if the result has several.")
    keywords: bool = Field(False, description="Keep the file's keywords and columns, which may identify the patient.")


class VisitSeries:
    """Splits several visits that were sent to a single-visit model.

    Attributes:
        cases_by_visit: One case per visit in chronological order, or empty if the upload was not split.
    """

    def __init__(self) -> None:
        self.cases_by_visit: dict[str, Case] = {}

    def select_last_visit(self, predictor: Predictor, case: Case) -> Case:
        """Return the last visit of `case`, or all of `case` if it has one visit or the model is longitudinal."""
        samples_by_visit: dict[str, list[CaseSample]] = {}
        for case_sample in case.samples:
            samples_by_visit.setdefault(case_sample.visit or "", []).append(case_sample)
        if predictor.card.visits or len(samples_by_visit) < 2:
            return case
        if "" in samples_by_visit:
            sample_name = samples_by_visit[""][0].sample.name
            raise InputError("unknown_visit", f"{sample_name}: a visit is required, because other files have one.")
        visits = list(samples_by_visit)
        ordered_visits = [visits[visit_index] for visit_index in order_visits(visits)]
        self.cases_by_visit = {visit: replace(case, samples=samples_by_visit[visit]) for visit in ordered_visits}
        return self.cases_by_visit[ordered_visits[-1]]


def add_review_routes(app: FastAPI) -> None:
    """Add this module's routes to `app`. FastAPI derives the released operationId from each route's `name`."""
    app.add_api_route(
        "/v1/report",
        create_report,
        methods=["POST"],
        name="report",
        response_class=Response,
        responses=describe_case_responses("text/html"),
        openapi_extra=CASE_OPERATION,
    )
    app.add_api_route(
        "/v1/export",
        create_export,
        methods=["POST"],
        name="export_sample",
        response_class=Response,
        responses=describe_case_responses(*(export_format.media_type for export_format in EXPORT_FORMATS.values())),
        openapi_extra=CASE_OPERATION,
    )
    app.add_api_route("/", render_review_page, include_in_schema=False)


async def create_report(request: Request, query: Annotated[CaseQuery, Query()]) -> Response:
    """Return one case as self-contained HTML. With several visits, report the last one and the burden over time."""
    series = VisitSeries()

    def build_response(predicted: PredictedCase) -> Response:
        predictor = predicted.predictor
        results_by_visit = {
            visit: predicted.result if case is predicted.case else predictor.predict_case(case)
            for visit, case in series.cases_by_visit.items()
        }
        if results_by_visit:
            request.state.context.audit_fields["visit_results"] = list(map(summarize_result, results_by_visit.values()))
        visits = [Visit.from_result(visit, result) for visit, result in results_by_visit.items()]
        samples = _get_reviewed_samples(predicted)
        html = render_case_report(predictor.card, predicted.result, samples, visits, predictor.validated_lod)
        return HTMLResponse(html, headers=NOSNIFF_HEADER)

    return await handle_case_request(request, query, build_response, select_case=series.select_last_visit)


async def create_export(request: Request, query: Annotated[ExportQuery, Query()]) -> Response:
    """Export one sample of a case with its scores as FCS or AnnData, or the model's gates for it as Gating-ML."""
    request.state.context.audit_fields["export"] = {"format": query.format, "keywords": query.keywords}

    def build_response(predicted: PredictedCase) -> Response:
        report_sample = _select_sample(_get_reviewed_samples(predicted), query.sample)
        if query.format != "gatingml":
            _reserve_export_memory(report_sample)
        content = export_sample(report_sample, query.format, predicted.result.model, query.keywords)
        export_format = EXPORT_FORMATS[query.format]
        headers = {"Content-Disposition": f'attachment; filename="{export_format.suffix}"', **NOSNIFF_HEADER}
        return Response(content, media_type=export_format.media_type, headers=headers)

    return await handle_case_request(request, query, build_response, select_case=VisitSeries().select_last_visit)


def render_review_page() -> Response:
    """Return the review page, which has no data and needs no key. BentoML's default page loads external scripts."""
    return HTMLResponse(render_template("review.html"), headers={"X-Frame-Options": "DENY", **NOSNIFF_HEADER})


def _get_reviewed_samples(predicted: PredictedCase) -> list[ReportSample]:
    return build_report_samples(predicted.predictor.card, predicted.case, predicted.result)


def _select_sample(samples: list[ReportSample], sample_number: int | None) -> ReportSample:
    if sample_number is None and len(samples) == 1:
        return samples[0]
    if sample_number is None or sample_number > len(samples):
        raise InputError("bad_request", f"An export has one sample. Set `sample` to a number from 1 to {len(samples)}.")
    return samples[sample_number - 1]


def _reserve_export_memory(report_sample: ReportSample) -> None:
    sample = report_sample.sample
    value_count = sample.count_stored_values()
    if sample.is_sparse:
        value_count *= 2  # Each nonzero value also has an index.
    elif value_count > MAX_EXPORTED_VALUES:
        raise LimitError(
            "too_large",
            f"The export would have {value_count:,} values, above the service's limit of {MAX_EXPORTED_VALUES:,}. "
            "Export the file with a local installation, which has no such limit.",
        )
    reserve_memory(BYTES_PER_EXPORTED_VALUE * value_count)
