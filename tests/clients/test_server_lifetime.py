"""How the example server starts and ends, and the load test's view of a server that goes wrong."""

import asyncio
import json
import os
import signal
import socket
import time

import numpy as np
import pytest

from tests.clients.servers import JSON, Example, Server, answer

pytestmark = [pytest.mark.client, pytest.mark.download]

QUICK = "--provider", "emulator", "--max-batch", 1
# In the worker alone. It logs each call of CUDA, and has a sticky error once the file "broken" exists.
MOCK_GPU = """
import os, sys
if "--multiprocessing-fork" in sys.orig_argv:
    import pytest
    from tests.mocks.mock_cupy import MockCuda
    cuda, calls = MockCuda().install(pytest.MonkeyPatch()), open("../calls", "w", buffering=1)
    def before_call(name):
        print(name, file=calls)
        cuda.sticky = 700 if os.path.exists("../broken") else None
    cuda.before_call = before_call
    from ep_cuda.examples import embed
    embed.MOST_TOKENS = 32
"""
ENDLESS_WARM_UP = """
import time
from ep_cuda.examples.server.batching import Embedder
Embedder.warm_up = lambda _: time.sleep(900)
"""
STOPS = {
    "Ctrl-C": lambda server: os.killpg(server.process.pid, signal.SIGINT),
    "SIGTERM": lambda server: server.process.terminate(),
}


def assert_nothing_is_left(server, status):
    assert server.end() == status and "Traceback" not in server.log and "Warning" not in server.log, (
        server.log
    )
    assert [*server.folder.iterdir(), *server.temporary.glob("pymp*")] == []


@pytest.mark.parametrize("how", STOPS)
def test_stopping_answers_the_requests_that_have_arrived(tmp_path, how):
    with Server(tmp_path, *QUICK) as server:
        with server.ready().paused():
            connections = [server.ask("A cat sleeps.") for _ in range(4)]
        STOPS[how](server)
        assert [answer(connection)[0] for connection in connections] == [200] * 4
        assert_nothing_is_left(server, 0)


@pytest.mark.parametrize("how", STOPS)
def test_stopping_during_the_warm_up(tmp_path, how):
    with Server(tmp_path, "--provider", "emulator", start_up=ENDLESS_WARM_UP) as server:
        server.wait_for("Warming up 30 shapes")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", server.port))
        STOPS[how](server)
        assert_nothing_is_left(server, 0)


def test_a_signal_that_another_thread_receives(tmp_path):
    """Linux prefers the thread whose id is given, and otherwise may choose any."""
    thread = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    with Server(tmp_path, "--provider", "cpu", start_up=thread) as server:
        pid = server.ready().process.pid
        time.sleep(1)  # for the main thread to begin its wait
        os.kill(max(set(map(int, os.listdir(f"/proc/{pid}/task"))) - {pid}), signal.SIGTERM)
        assert server.end(20) == 0


def test_sigterm_to_all_its_processes(tmp_path):
    """As systemd sends it by default."""
    with Server(tmp_path, *QUICK) as server:
        os.killpg(server.ready().process.pid, signal.SIGTERM)
        assert server.end() == 0 and "Traceback" not in server.log, server.log


def test_killing_it_leaves_no_process(tmp_path):
    with Server(tmp_path, *QUICK) as server:
        assert len(server.ready().processes()) >= 4
        server.process.kill()
        assert server.end() == -signal.SIGKILL


@pytest.mark.parametrize(
    ("moment", "start_up"), [("Warming up", ENDLESS_WARM_UP), ("Ready at", "")], ids=["early", "late"]
)
def test_it_fails_when_its_worker_is_killed(tmp_path, moment, start_up):
    with Server(tmp_path, *QUICK, start_up=start_up) as server:
        server.wait_for(moment)
        os.kill(server.worker, signal.SIGKILL)
        assert_nothing_is_left(server, 1)
        assert "one of its processes ended" in server.log


def test_on_a_gpu_the_first_request_replays_a_graph_and_a_sticky_error_ends_it(tmp_path):
    with Server(tmp_path, "--provider", "cuda", "--max-batch", 1, start_up=MOCK_GPU) as server:
        server.ready()
        warm_up = (tmp_path / "calls").read_text()
        assert [answer(server.ask("cat " * count))[0] for count in (3, 20)] == [200, 200]
        calls = (tmp_path / "calls").read_text().removeprefix(warm_up).split()
        assert calls.count("graphLaunch") == 2 and server.stats()["is_gpu"]
        assert not {"malloc", "hostAlloc", "graphInstantiate", "moduleLoadData"} & set(calls)
        (tmp_path / "broken").touch()
        assert answer(server.ask("cat"))[0] == 503
        assert server.end() == 1 and "sticky" in server.log


def test_without_a_gpu_it_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with Server(tmp_path / "strict", "--provider", "cuda") as server:
        assert_nothing_is_left(server, 1)
        assert "No usable GPU" in server.log
    with Example(tmp_path / "load", "load_test", "--provider", "cuda") as load:
        assert_nothing_is_left(load, 1)
        assert "No usable GPU" in load.log and "did not start" in load.log


@pytest.mark.parametrize(
    ("name", "module"), [("server", "litserve"), ("server", "tokenizers"), ("load_test", "aiohttp")]
)
def test_without_the_extra_it_says_so(tmp_path, name, module):
    with Example(tmp_path, name, start_up=f"import sys; sys.modules[{module!r}] = None") as example:
        assert_nothing_is_left(example, 1)
        assert module in example.log and 'Install ep-cuda with its "server" extra' in example.log


def test_litserves_key_guards_the_stats_too(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_SERVER_API_KEY", "right")
    with Server(tmp_path, "--provider", "cpu") as server:
        server.ready()
        for key, status in ("wrong", 401), ("right", 200):
            headers = JSON | {"X-API-Key": key}
            assert answer(server.send(b'{"text": "cat"}', headers))[0] == status
            assert answer(server.send(None, headers, "GET", "/stats"))[0] == status


def test_a_port_in_use_is_named(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        Server(tmp_path, port=taken.getsockname()[1]) as server,
    ):
        assert_nothing_is_left(server, 1)
        assert f"Cannot listen on port {server.port}" in server.log


def test_the_load_test_starts_and_stops_its_own_server(tmp_path):
    options = "--provider", "emulator", "--clients", 2, "--seconds", 1
    with Example(tmp_path, "load_test", *options) as load:
        assert load.end(900) == 0, load.log
        assert_nothing_is_left(load, 0)
    *_, header, row, caveat = load.log.splitlines()
    assert " ".join(header.split()).startswith("clients requests requests/s p50 ms p99 ms errors")
    assert row.split()[0::5] == ["2", "0"] and "nothing about a GPU" in caveat


def test_killing_the_load_test_stops_its_server(tmp_path):
    with Example(tmp_path, "load_test", "--provider", "emulator", start_up=ENDLESS_WARM_UP) as load:
        load.wait_for("Warming up")
        load.process.kill()
        load.end(30)
        assert "Ready at" not in load.log


def test_the_load_test_counts_errors_and_wrong_answers_apart():
    from aiohttp import test_utils, web

    from ep_cuda.examples.load_test import clients

    sent = dict.fromkeys(["right", "off", "short", "nan", "garbled", "refused", "dropped"], 0)

    async def embed(request):
        text = (await request.json())["text"]
        sent[text] += 1
        if text == "dropped":
            request.transport.close()
        vector = {"off": [1, 0.02], "short": [1], "nan": [1, np.nan]}.get(text, [1, 0])
        body = "{" if text == "garbled" else json.dumps({"embedding": vector})
        return web.Response(text=body, status=504 if text == "refused" else 200)

    async def stats(_):
        counts = {"texts": 0, "batches": 0, "session": {"programs_built": 0}}
        return web.json_response({"device": "none", "is_gpu": False, **counts})

    async def measure():
        app = web.Application()
        app.add_routes([web.post("/embed", embed), web.get("/stats", stats)])
        async with test_utils.TestServer(app, host="127.0.0.1") as server:
            expected = dict.fromkeys(sent, np.array([1.0, 0.0]))
            return await clients.measure(f"http://127.0.0.1:{server.port}", expected, [8], 0.5)

    (row,) = asyncio.run(measure())["rows"]
    assert all(sent.values()) and (row["requests"], row["requests"] - row["errors"]) == (
        sum(sent.values()),
        sent["right"],
    )
    assert row["errors_by_kind"] == {
        "wrong answer": sum(sent[text] for text in ("off", "short", "nan", "garbled")),
        "status 504": sent["refused"],
        "ServerDisconnectedError": sent["dropped"],
    }
    assert 0 < row["requests_per_second"] <= sent["right"] / 0.5


def test_the_load_test_could_tell_any_two_of_its_texts_apart():
    from ep_cuda.examples.load_test import clients

    vectors = np.array(list(clients.expected_embeddings().values()))
    distances = np.linalg.norm(vectors[:, None] - vectors, axis=-1) + np.eye(16)
    assert distances.min() > 10 * clients._TOLERANCE
