"""A client for the HTTP service, with retries while the service is busy or restarting."""

import io
import json
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Self

import httpx
import tenacity

from cytoserve.errors import CytoserveError, InputError, UnavailableError

type FileSource = str | os.PathLike[str] | bytes
type FileSources = FileSource | list[FileSource] | Mapping[str, FileSource]

RETRYABLE_STATUSES = {429, 502, 503}
MAX_BACKOFF_SECONDS = 30


class ServiceError(CytoserveError):
    """The service returned an error response.

    Attributes:
        status: The HTTP status.
        retry_after: The seconds in the `Retry-After` header, or 0.
    """

    def __init__(self, code: str, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(code, message)
        self.status = status
        self.retry_after = retry_after


class Client:
    """A thread-safe client that retries after 429, 502, 503 and connection failures.

    Args:
        url: The base URL of the service.
        api_key: The API key, by default the value of `CYTOSERVE_API_KEY`.
        retry_seconds: The time after which a request is no longer retried.
    """

    def __init__(
        self, url: str = "http://127.0.0.1:3000", api_key: str | None = None, retry_seconds: float = 120
    ) -> None:
        api_key = (api_key or os.environ.get("CYTOSERVE_API_KEY", "")).strip()
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http_client = httpx.Client(base_url=url, headers=headers, timeout=httpx.Timeout(180, connect=10))
        self._retry_seconds = retry_seconds

    def predict(
        self,
        model: str,
        files: FileSources,
        *,
        case: str | None = None,
        covariates: Mapping[str, object] | None = None,
        diagnostic: FileSources | None = None,
        alias: Mapping[str, str] | Sequence[str] | str = (),
        **query: str | int | bool,
    ) -> dict[str, Any]:
        """Predict one case.

        Args:
            model: `NAME`, `NAME@ALIAS` or `NAME/VERSION`.
            files: A path or a file's bytes, a list of those, or a mapping to them from `TUBE` or `TUBE@VISIT`.
            case: An id, which the result returns unchanged.
            covariates: The value of each covariate that the model requires.
            diagnostic: The patient's own sample from diagnosis, in the same forms as `files`.
            alias: The files' spellings of the model's markers, as `{"PD-1": "CD279"}` or `"PD-1=CD279"`.
            **query: Other query parameters of POST /v1/predict, such as `cells=True`.

        Returns:
            The result, in the format of `Result.to_dict`.

        Raises:
            ServiceError: The service rejected the request.
            UnavailableError: The service was unreachable for `retry_seconds`.
            InputError: A file cannot be opened.
        """
        text_fields = {"case": case, "covariates": covariates and json.dumps(dict(covariates), default=str)}
        if isinstance(alias, Mapping):
            alias = [f"{marker}={spelling}" for marker, spelling in alias.items()]
        file_fields = [(label or "files", file) for label, file in _label_files(files)]
        if diagnostic is not None:
            file_fields += [
                (f"diagnostic:{tube}" if tube else "diagnostic", file) for tube, file in _label_files(diagnostic)
            ]

        def send_request(headers: dict[str, str]) -> httpx.Response:
            # A form excludes the case id from the URL, which proxies log. File names are not sent.
            with ExitStack() as open_files:
                return self._http_client.post(
                    "/v1/predict",
                    params={"model": model, "alias": alias, **query},
                    data={field_name: value for field_name, value in text_fields.items() if value},
                    files=[
                        (field_name, (f"file {file_number}", _open_file(file, open_files)))
                        for file_number, (field_name, file) in enumerate(file_fields, 1)
                    ],
                    headers=headers,
                )

        return self._send_with_retries(send_request)

    def models(self) -> list[dict[str, Any]]:
        """Return the name, version, variant, aliases and AUC of every registered version."""
        response = self._send_with_retries(lambda headers: self._http_client.get("/v1/models", headers=headers))
        return list(response["models"])

    def close(self) -> None:
        """Close the client's connections."""
        self._http_client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send_with_retries(self, send_request: Callable[[dict[str, str]], httpx.Response]) -> dict[str, Any]:
        """Return the JSON response. Requests are idempotent, and all attempts have one request id in the audit log."""
        headers = {"X-Request-ID": str(uuid.uuid4())}
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_retryable),
            wait=_compute_retry_delay,
            stop=tenacity.stop_before_delay(self._retry_seconds),
            reraise=True,
        )
        try:
            return retrying(lambda: _parse_response(send_request(headers)))
        except httpx.TransportError as error:
            raise UnavailableError(
                "unreachable",
                f"The service at {self._http_client.base_url.host} is unreachable ({error}). Check the URL.",
            ) from error


def _label_files(files: FileSources) -> list[tuple[str, FileSource]]:
    if isinstance(files, Mapping):
        return list(files.items())
    return [("", file) for file in (files if isinstance(files, list) else [files])]


def _open_file(file: FileSource, open_files: ExitStack) -> IO[bytes]:
    """Return `file` as a stream, which httpx sends in chunks. With bytes, it copies the remainder after every write."""
    try:
        return io.BytesIO(file) if isinstance(file, bytes) else open_files.enter_context(Path(file).open("rb"))
    except OSError as error:
        raise InputError("unreadable_file", f"{file!s}: the file cannot be opened ({error.strerror}).") from None


def _parse_response(response: httpx.Response) -> dict[str, Any]:
    code = "bad_answer"
    message = f"The response (status {response.status_code}) is not from cytoserve. Check the URL and any proxy."
    with suppress(ValueError, KeyError, TypeError):
        if response.is_success:
            return dict(response.json())
        detail = response.json()["error"]
        code, message = detail["code"], detail["message"]
    retry_after = response.headers.get("retry-after", "")
    raise ServiceError(code, message, response.status_code, int(retry_after) if retry_after.isdecimal() else 0)


def _is_retryable(error: BaseException) -> bool:
    if isinstance(error, ServiceError):
        return error.status in RETRYABLE_STATUSES
    return isinstance(error, httpx.NetworkError | httpx.TimeoutException | httpx.RemoteProtocolError)


def _compute_retry_delay(state: tenacity.RetryCallState) -> float:
    """Return the `Retry-After` seconds plus a randomized exponential backoff."""
    retry_after: float = getattr(state.outcome and state.outcome.exception(), "retry_after", 0)
    return retry_after + tenacity.wait_random_exponential(0.25, MAX_BACKOFF_SECONDS)(state)
