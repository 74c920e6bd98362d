"""Clients in a closed loop: each keeps its connection, and sends its next request once it has an answer."""

import asyncio
import itertools
import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
import numpy as np
from numpy.typing import NDArray

import ep_cuda
from ep_cuda.examples import embed

Expected = Mapping[str, NDArray[np.float64]]
# Each sentence alone and with those that follow it: 16 texts, of 9 to 35 tokens.
TEXTS = [" ".join((embed.SENTENCES * 2)[first:][:count]) for count in range(1, 5) for first in range(4)]
_TOLERANCE = (
    0.01  # of the distance between unit vectors; any two of the texts are over ten times as far apart
)
_REQUEST_SECONDS = 60


def expected_embeddings() -> Expected:
    """From NumPy, which shares no kernel with a GPU, and for each text alone, without padding."""
    tokenizer = embed.load_tokenizer()
    encodings = {text: tokenizer.encode(text) for text in TEXTS}
    with ep_cuda.InferenceSession(embed.download("onnx/model.onnx"), "cpu") as session:
        return {text: embed.embed(session, embed.padded([e], 1, len(e)))[0] for text, e in encodings.items()}


async def measure(url: str, expected: Expected, counts: Sequence[int], seconds: float) -> dict[str, Any]:
    """A row for each number of clients."""
    async with aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(_REQUEST_SECONDS),
        headers={"Accept-Encoding": "identity"},  # gzip would cost the server more than loopback saves
    ) as http:
        clients = _Clients(http, expected)
        if not (stats := await clients.stats()):
            raise ep_cuda.Error(f"The example server does not answer at {url}/stats.")
        rows = [await clients.measure(count, seconds) for count in counts]
    return {"device": stats["device"], "is_gpu": stats["is_gpu"], "rows": rows}


class _Clients:
    def __init__(self, http: aiohttp.ClientSession, expected: Expected) -> None:
        self._http, self._expected, self._texts = http, expected, itertools.cycle(expected)

    async def measure(self, clients: int, seconds: float) -> dict[str, Any]:
        """Only right answers count for the throughput and the percentiles."""
        times: list[float] = []
        errors: Counter[str] = Counter()

        async def client() -> None:
            while time.perf_counter() < start + seconds:
                if isinstance(outcome := await self._request(), str):
                    errors[outcome] += 1
                else:
                    times.append(outcome)

        before, *_ = await asyncio.gather(*(self.stats() for _ in range(clients)))  # opens the connections
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        elapsed = time.perf_counter() - start
        p50, p99 = np.percentile(times, [50, 99]).tolist() if times else (None, None)
        return {
            "clients": clients,
            "requests": len(times) + errors.total(),
            "requests_per_second": len(times) / elapsed,
            "p50_ms": p50,
            "p99_ms": p99,
            "errors": errors.total(),
            "errors_by_kind": dict(errors),
            **_servers_share(before, await self.stats()),
        }

    async def stats(self) -> Any:
        """None if the server has gone, or is another one."""
        try:
            async with self._http.get("/stats", allow_redirects=False) as response:
                stats = await response.json()
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return None
        return stats if isinstance(stats, dict) and "session" in stats else None

    async def _request(self) -> float | str:
        """Its milliseconds, or what went wrong."""
        text, start = next(self._texts), time.perf_counter()
        try:
            async with self._http.post("/embed", json={"text": text}, allow_redirects=False) as response:
                body = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            return type(error).__name__
        ms = 1000 * (time.perf_counter() - start)
        if response.status != 200:
            return f"status {response.status}"
        return ms if _is_right(body, self._expected[text]) else "wrong answer"


def _is_right(body: bytes, expected: NDArray[np.float64]) -> bool:
    try:
        vector = np.array(json.loads(body)["embedding"], np.float64)
    except (ValueError, LookupError, TypeError):
        return False
    return vector.shape == expected.shape and bool(np.linalg.norm(vector - expected) <= _TOLERANCE)


def _servers_share(before: Any, after: Any) -> dict[str, float | None]:
    if not (before and after):
        return {"mean_batch": None, "programs_built": None}
    texts, batches = (after[key] - before[key] for key in ("texts", "batches"))
    built = after["session"]["programs_built"] - before["session"]["programs_built"]
    return {"mean_batch": texts / batches if batches else None, "programs_built": built}
