"""Shadow scoring: a challenger predicts the cases that the champion served. No client receives its results."""

import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from cytoserve.data.case import Case
from cytoserve.engine.predictor import Predictor
from cytoserve.engine.threads import use_cancellation_check
from cytoserve.errors import UnavailableError
from cytoserve.serving.audit import AuditLog, summarize_result
from cytoserve.serving.http.errors import DeadlineError, convert_exception
from cytoserve.serving.metrics import Metrics

MAX_PENDING_CASES = 8
MAX_PENDING_BYTES = 256 << 20


class ShadowScorer:
    """Scores cases in one background thread, and writes each outcome to the audit log and the metrics."""

    def __init__(self, audit_log: AuditLog, metrics: Metrics, timeout_seconds: float) -> None:
        self._audit_log = audit_log
        self._metrics = metrics
        self._timeout_seconds = timeout_seconds
        self._executor = ThreadPoolExecutor(1, "cytoserve-shadow")
        self._lock = threading.Lock()
        self._pending_sizes: deque[int] = deque()

    def submit_case(
        self, challenger: Predictor, case: Case, *, byte_count: int, champion_label: str, request_id: str
    ) -> None:
        """Queue `case`, or count it as skipped if that would exceed `MAX_PENDING_CASES` or `MAX_PENDING_BYTES`.

        Args:
            challenger: The model to score with.
            case: The case that the champion predicted.
            byte_count: The memory that `case` occupies.
            champion_label: The label to compare with the challenger's.
            request_id: The id of the original request, which the shadow record repeats.
        """
        with self._lock:
            is_full = len(self._pending_sizes) >= MAX_PENDING_CASES
            if is_full or sum(self._pending_sizes) + byte_count > MAX_PENDING_BYTES:
                self._metrics.record_shadow_outcome(challenger.identity, "skipped")
                return
            self._pending_sizes.append(byte_count)
        self._executor.submit(self._score_case, challenger, case, champion_label, request_id)

    def shutdown(self) -> None:
        """Cancel the queued cases, and wait for the running one."""
        self._executor.shutdown(cancel_futures=True)

    def _score_case(self, challenger: Predictor, case: Case, champion_label: str, request_id: str) -> None:
        deadline = time.monotonic() + self._timeout_seconds

        def check_deadline() -> None:
            if time.monotonic() > deadline:
                raise DeadlineError("deadline_passed", f"The challenger exceeded {self._timeout_seconds:g} s.")

        record: dict[str, Any] = {"request_id": request_id, "shadow": True, "model": asdict(challenger.identity)}
        try:
            with use_cancellation_check(check_deadline):
                result = challenger.predict_case(case)
            outcome = "agreed" if result.prediction.label == champion_label else "disagreed"
            record |= {"outcome": outcome, "result": summarize_result(result)}
        except Exception as exception:
            outcome = "failed"
            record["outcome"] = convert_exception(exception, request_id).code
        with suppress(UnavailableError):
            self._audit_log.append_record(record, durable=False)
        with self._lock:
            self._pending_sizes.popleft()
        self._metrics.record_shadow_outcome(challenger.identity, outcome)
