"""A load generator that runs in a background thread and verifies every response."""

import asyncio
import json
import random
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import aiohttp

MAX_DURATION_SECONDS = 3600
MAX_CONNECTIONS = 1000
UPLOAD_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Payload:
    """A request body.

    Attributes:
        weight: Its relative frequency among the payloads.
        expected_results: The correct result for each model version, or None if the body must be rejected with 422.
    """

    name: str
    content: bytes
    weight: float
    expected_results: Mapping[int, dict] | None


@dataclass(frozen=True)
class RequestRecord:
    """One completed request.

    Attributes:
        outcome: `correct`, `incorrect`, `busy`, any other HTTP status, or the reason that there was no response.
        version: The model version in the response, if there was a result.
    """

    payload_name: str
    outcome: str
    latency_seconds: float
    version: int | None = None


class LoadGenerator:
    """Posts random `payloads` to `url` while it is entered as a context manager.

    Args:
        url: The prediction URL, including its query.
        api_key: The service's API key.
        payloads: The bodies to sample from, by weight.
        client_count: Closed-loop load: this many clients each wait for a response before sending again.
        requests_per_second: Open-loop load: Poisson arrivals at this rate, regardless of the responses.
        duration_seconds: The time after which no new request is sent.
    """

    def __init__(
        self,
        url: str,
        api_key: str,
        payloads: Sequence[Payload],
        *,
        client_count: int = 0,
        requests_per_second: float = 0,
        duration_seconds: float = MAX_DURATION_SECONDS,
    ) -> None:
        self.records: list[RequestRecord] = []
        self._url = url
        self._api_key = api_key
        self._payloads = payloads
        self._client_count = client_count
        self._requests_per_second = requests_per_second
        self._end_time = time.monotonic() + duration_seconds
        self._rng = random.Random(0)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._generate_load()), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._end_time = 0
        self._thread.join()

    @property
    def is_running(self) -> bool:
        return time.monotonic() < self._end_time

    def count_outcomes(self) -> Counter[str]:
        return Counter(record.outcome for record in self.records)

    async def _generate_load(self) -> None:
        connector = aiohttp.TCPConnector(limit=MAX_CONNECTIONS)
        async with (
            aiohttp.ClientSession(connector=connector, headers={"X-API-Key": self._api_key}) as session,
            asyncio.TaskGroup() as tasks,
        ):
            for _ in range(self._client_count):
                tasks.create_task(self._run_client(session))
            next_arrival_time = time.monotonic()
            while self._requests_per_second and self.is_running:
                tasks.create_task(self._send_request(session))
                next_arrival_time += self._rng.expovariate(self._requests_per_second)
                await asyncio.sleep(max(0, next_arrival_time - time.monotonic()))

    async def _run_client(self, session: aiohttp.ClientSession) -> None:
        while self.is_running:
            await self._send_request(session)

    async def _send_request(self, session: aiohttp.ClientSession) -> None:
        [payload] = self._rng.choices(self._payloads, [candidate.weight for candidate in self._payloads])
        start_time = time.monotonic()
        version = None

        async def generate_chunks():
            for offset in range(0, len(payload.content), UPLOAD_CHUNK_BYTES):
                yield memoryview(payload.content)[offset : offset + UPLOAD_CHUNK_BYTES]

        try:
            headers = {"Content-Length": str(len(payload.content))}
            async with session.post(self._url, data=generate_chunks(), headers=headers) as response:
                body = await response.read()
            if response.status == 200:
                result = json.loads(body)
                version = result["model"]["version"]
                is_correct = payload.expected_results and result == payload.expected_results.get(version)
                outcome = "correct" if is_correct else "incorrect"
            elif response.status == 429 and "Retry-After" in response.headers:
                outcome = "busy"
            elif response.status == 422 and payload.expected_results is None:
                outcome = "correct"
            else:
                outcome = str(response.status)
        except (aiohttp.ClientError, TimeoutError) as error:
            outcome = f"no response to {payload.name}: {type(error).__name__}"
        self.records.append(RequestRecord(payload.name, outcome, time.monotonic() - start_time, version))
