"""The stages common to every route that predicts a case: model lookup, upload, parsing, prediction and encoding."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

from fastapi import Request, Response

from cytoserve.data.case import Case
from cytoserve.engine.predictor import Predictor
from cytoserve.engine.result import Result
from cytoserve.errors import LimitError, UnavailableError
from cytoserve.registry.references import ModelReference
from cytoserve.serving.audit import summarize_result
from cytoserve.serving.http.admission import Reservation
from cytoserve.serving.http.middleware import RequestContext
from cytoserve.serving.http.parsing import is_diagnostic_file, parse_case
from cytoserve.serving.http.schemas import CaseQuery
from cytoserve.serving.http.uploads import RequestBody, UploadReader
from cytoserve.serving.runtime import Runtime

MIN_MODEL_LOAD_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class PredictedCase:
    """A case, its result and the predictor that produced it."""

    predictor: Predictor
    case: Case
    result: Result


def admit_request(request: Request, content_length: int = 0) -> Reservation:
    """Reserve capacity for `request` until its response has been sent, or raise `BusyError`."""
    context: RequestContext = request.state.context
    reservation = Reservation(request.app.state.runtime.admission, content_length)
    context.resources.callback(reservation.release)
    return reservation


async def handle_case_request(
    request: Request,
    query: CaseQuery,
    build_response: Callable[[PredictedCase], Response],
    *,
    variance: bool = False,
    select_case: Callable[[Predictor, Case], Case] = lambda _, case: case,
) -> Response:
    """Predict the case in the body of `request`, and set the request's audit fields.

    Args:
        request: The request, whose body has not been read.
        query: The validated query parameters.
        build_response: Encodes the prediction. It runs in the request's worker thread, under its deadline.
        variance: Whether to compute the variance of each cell score.
        select_case: Returns the case to predict, from the case that contains all uploaded samples.
    """
    runtime: Runtime = request.app.state.runtime
    context: RequestContext = request.state.context
    metrics = runtime.metrics
    reference = ModelReference.parse(query.model)
    upload_reader = UploadReader(request, runtime.settings)
    reservation = admit_request(request, upload_reader.content_length)
    with metrics.time_stage("model"):
        predictor = await _wait_for_predictor(runtime, reference)
    context.audit_fields["model"] = asdict(predictor.identity)
    with metrics.time_stage("upload"):
        body = await upload_reader.read_body(reservation.reserve_body)
    enqueue_time = time.perf_counter()

    def predict_and_encode() -> tuple[PredictedCase, Response]:
        metrics.stage_seconds.labels("queue").observe(time.perf_counter() - enqueue_time)
        with metrics.time_stage("read"):
            case = select_case(predictor, _read_case(body, query, context, runtime.settings.max_events))
        with metrics.time_stage("predict"):
            predicted_case = PredictedCase(
                predictor, case, predictor.predict_case(case, sha256=True, variance=variance)
            )
        with metrics.time_stage("encode"):
            return predicted_case, build_response(predicted_case)

    # After the body, the only ASGI message that `receive` can return is the disconnect.
    predicted_case, response = await reservation.run_job(predict_and_encode, request.receive)
    result = predicted_case.result
    context.audit_fields["result"] = summarize_result(result)
    context.success_callbacks.append(partial(metrics.record_result, result))
    challenger = runtime.model_cache.get_challenger(reference)
    if challenger and challenger.identity != result.model:
        context.success_callbacks.append(
            partial(
                runtime.shadow_scorer.submit_case,
                challenger,
                predicted_case.case,
                byte_count=reservation.reserved_bytes,
                champion_label=result.prediction.label,
                request_id=context.request_id,
            )
        )
    return response


async def _wait_for_predictor(runtime: Runtime, reference: ModelReference) -> Predictor:
    try:
        async with asyncio.timeout(max(MIN_MODEL_LOAD_TIMEOUT_SECONDS, runtime.settings.deadline_seconds)):
            return await runtime.model_cache.get_predictor(reference)
    except TimeoutError:
        raise UnavailableError("registry_unavailable", f"Model {reference} is still loading. Retry later.") from None


def _read_case(body: RequestBody, query: CaseQuery, context: RequestContext, max_events: int) -> Case:
    """Parse `body`, and add its SHA-256 digests to the audit fields even if parsing fails."""
    case = None
    try:
        case = parse_case(body, query)
    finally:
        if case is None or body.is_json:
            digests = [file.compute_sha256() for file in body.files if not is_diagnostic_file(file)]
            diagnostic_digests = [file.compute_sha256() for file in body.files if is_diagnostic_file(file)]
        else:
            digests = [case_sample.sample.sha256 for case_sample in case.samples]
            diagnostic_digests = [case_sample.sample.sha256 for case_sample in case.diagnostic]
        context.audit_fields["sha256"] = digests
        if diagnostic_digests:
            context.audit_fields["diagnostic_sha256"] = diagnostic_digests
    event_count = sum(len(case_sample.sample) for case_sample in (*case.samples, *case.diagnostic))
    if event_count > max_events:
        raise LimitError(
            "too_large", f"The case has {event_count:,} events, above the limit of {max_events:,}. Split it."
        )
    return case
