"""The endpoints. LitServe answers HTTP in one process, and batches and runs the model in a worker."""

import ctypes
import gc
import json
import multiprocessing
import sys
from queue import Queue
from typing import Annotated, Any

import litserve
from fastapi import Depends, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from litserve.loops import BatchedLoop
from pydantic import BaseModel, StringConstraints

import ep_cuda
from ep_cuda.examples import common, embed
from ep_cuda.examples.server import processes
from ep_cuda.examples.server.batching import Embedder, Embedding

# Tokenising takes the whole batch's time, so a text far beyond what the model reads is refused.
MOST_CHARACTERS = 10_000
MOST_BYTES = 128 * 1024  # JSON may spend 12 on a character
_STATS_BYTES = 4096
_DRAINING_SECONDS = 10
_FORM = 'Send {"text": "..."} in UTF-8, with Content-Type: application/json.'


class Question(BaseModel):  # type: ignore[misc]
    """Every check belongs here. What `decode_request` raises, LitServe sends to the whole batch."""

    # With constraints pydantic also refuses lone surrogates, on which the tokeniser would raise.
    text: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MOST_CHARACTERS)]


class Answer(BaseModel):  # type: ignore[misc]
    embedding: list[float]
    tokens: int


class EmbeddingAPI(litserve.LitAPI):  # type: ignore[misc]
    """It is pickled for the worker, where all but the constructor runs."""

    def __init__(self, provider: str | None, max_batch: int) -> None:
        super().__init__(max_batch_size=max_batch, api_path="/embed", loop=_WaitingLoop())
        self._provider = provider
        self.stats = multiprocessing.get_context("spawn").Array(ctypes.c_char, _STATS_BYTES)
        self.has_lost_device = False

    def setup(self, device: str) -> None:
        processes.follow_parent()
        try:
            session = common.open_session(embed.download("onnx/model.onnx"), self._provider)
            self._embedder = Embedder(session, embed.load_tokenizer(), self.max_batch_size)
            if session.device_name != "cpu":  # NumPy has nothing to prepare
                print(f"Warming up {len(self._embedder.shapes)} shapes on {session.device_name}.", flush=True)
                self._embedder.warm_up()
        except ep_cuda.Error as error:
            sys.exit(str(error))
        gc.freeze()  # a full collection over the model and its programs would stall a batch
        self._publish_stats()

    def decode_request(self, request: Question) -> str:
        return request.text

    def predict(self, texts: list[str]) -> list[Embedding]:
        try:
            embeddings = self._embedder.embed(texts)
        except ep_cuda.Error as error:
            print(error, file=sys.stderr)
            self.has_lost_device = isinstance(error, ep_cuda.FatalDeviceError)
            raise HTTPException(503, "The device failed. The server's log says why.") from error
        self._publish_stats()
        return embeddings

    def encode_response(self, output: Embedding) -> Answer:
        return Answer(embedding=output.vector.tolist(), tokens=output.tokens)

    def _publish_stats(self) -> None:
        self.stats.value = json.dumps(self._embedder.stats()).encode()


class _WaitingLoop(BatchedLoop):  # type: ignore[misc]
    """A batch is what has arrived while the last one ran, so a lone request waits for no other.

    LitServe does that without a batch_timeout too, but then polls its empty queue with a whole core.
    """

    def get_batch_requests(self, lit_api: EmbeddingAPI, request_queue: "Queue[Any]", transport: Any) -> Any:
        if lit_api.has_lost_device:  # only a new process can use it again
            sys.exit(1)
        return super().get_batch_requests(lit_api, _WaitsForFirst(request_queue), transport)


class _WaitsForFirst:
    def __init__(self, queue: "Queue[Any]") -> None:
        self._queue, self._is_first = queue, True

    def get_nowait(self) -> Any:
        block, self._is_first = self._is_first, False
        return self._queue.get(block)


class _Server(litserve.LitServer):  # type: ignore[misc]
    def launch_inference_worker(self, lit_api: EmbeddingAPI) -> Any:
        with processes.ignoring_ctrl_c():
            return super().launch_inference_worker(lit_api)


async def _refuse(_: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer quotes the input, and fails on what JSON cannot hold: surrogates, NaN, bytes."""
    first = error.errors()[0]
    place = "text" if "text" in first["loc"] else "body"
    return JSONResponse({"detail": f"{place}: {first['msg']}. {_FORM}"}, 422)


def serve(provider: str | None, host: str, port: int, max_batch: int) -> int:
    """Until Ctrl-C or SIGTERM. The port opens after the warm-up. Returns the exit status."""
    api = EmbeddingAPI(provider, max_batch)
    # "cpu" only keeps LitServe from starting a worker for each GPU. Its Swagger page would load from a CDN.
    server = _Server(api, accelerator="cpu", max_payload_size=MOST_BYTES, disable_openapi_url=True)
    server.uvicorn_graceful_timeout = _DRAINING_SECONDS
    server._monitor_workers = False  # `supervise` does that, and two shutdowns would collide
    server.app.add_exception_handler(RequestValidationError, _refuse)
    announcements = [f"Ready at http://{'[::]' if host == '::' else host}:{port}"]

    async def stats() -> Response:
        return Response(api.stats.value, media_type="application/json")

    async def announce() -> None:
        """uvicorn calls it when it has begun to listen, and then periodically."""
        if announcements:
            print(announcements.pop(), flush=True)

    def run() -> None:
        try:
            server.run(host, port, log_level="warning", generate_client_file=False, callback_notify=announce)
        except SystemExit:  # uvicorn has printed the reason
            sys.exit(f"Cannot listen on port {port}. --port chooses another.")

    server.app.add_api_route("/stats", stats, dependencies=[Depends(server.setup_auth())])
    return processes.supervise(run)
