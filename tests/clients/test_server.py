"""The example server's answers, against onnxruntime's for each text alone."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer

from ep_cuda.examples import embed
from tests.clients.servers import JSON, Example, Server, answer

pytestmark = [pytest.mark.client, pytest.mark.download]

MAX_BATCH, SHAPES = 6, 4 * 5
TOLERANCE = 3e-3  # of the distance between unit vectors, in TF32
MALFORMED = {
    "not JSON": (b"hello", JSON, 422),
    "cut off": (b'{"text": "hel', JSON, 422),
    "no body": (b"", JSON, 422),
    "not UTF-8": (b'{"text": "\xff"}', JSON, 400),
    "not UTF-8 and no JSON type": (b"\xff\xfe\xfd", {"Content-Type": "text/plain"}, 422),
    "a form": (b"text=hello", {"Content-Type": "application/x-www-form-urlencoded"}, 422),
    "a list": (b'["hello"]', JSON, 422),
    "null": (b"null", JSON, 422),
    "no text": (b'{"txt": "hello"}', JSON, 422),
    "a number": (b'{"text": 7}', JSON, 422),
    "NaN": (b'{"text": NaN}', JSON, 422),
    "a long number": (b'{"text": %s}' % (b"9" * 9000), JSON, 400),
    "several texts": (b'{"text": ["a", "b"]}', JSON, 422),
    "deeply nested": (b"[" * 100_000, JSON, 400),
    "empty": (b'{"text": ""}', JSON, 422),
    "blank": (b'{"text": " \\n"}', JSON, 422),
    "a lone surrogate": (b'{"text": "a \\ud83d cat"}', JSON, 422),
    "a surrogate's bytes": (b'{"text": "a \xed\xa0\xbd cat"}', JSON, 422),
    "a lone surrogate as a key": (b'{"\\udc00": 1}', JSON, 422),
    "too long": (b'{"text": "%s"}' % (b"a" * 10_001), JSON, 422),
    "huge": (b'{"text": "%s"}' % (b"a" * 20_000_000), JSON, 413),
    "huge, in chunks": ([b'{"text": "', *[b"a" * 50_000] * 40, b'"}'], JSON, 413),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With the default provider: the GPU, or else the emulator."""
    with Server(tmp_path_factory.mktemp("server"), "--max-batch", MAX_BATCH) as server:
        yield server.ready()
        server.process.terminate()
        assert server.end() == 0 and "Traceback" not in server.log, server.log
        assert not list(server.folder.iterdir())


@pytest.fixture(scope="module")
def check():
    session = onnxruntime.InferenceSession(
        embed.download("onnx/model.onnx"), providers=["CPUExecutionProvider"]
    )
    tokenizer = Tokenizer.from_file(embed.download("tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def check(connection, text):
        status, found = answer(connection)
        ids = np.int64([tokenizer.encode(text).ids])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, feeds)[0][0].mean(0, np.float64)
        assert (status, found["tokens"]) == (200, ids.size)
        assert np.linalg.norm(found["embedding"] - mean / np.linalg.norm(mean)) <= TOLERANCE
        return np.array(found["embedding"])

    return check


def words(count):
    """Each is one token, and the tokeniser adds two."""
    choices = ["cat", "bank", "river", "money", "sleep", "green", "seven", "under"]
    return " ".join(np.random.default_rng(count).choice(choices, count))


def work(server):
    stats = server.stats()
    return np.array([stats["batches"], stats["texts"], stats["session"]["runs"]])


@pytest.mark.parametrize(
    "text",
    [*map(words, (1, 14, 15, 62, 254, 255, 1500)), "Grüße, 世界 🐈", "\0", "[SEP] [PAD]", "🐈" * 10_000],
    ids=lambda text: ascii(text[:12]) + str(len(text)),
)
def test_a_text_alone(server, check, text):
    check(server.ask(text), text)


@pytest.mark.parametrize(
    ("counts", "runs"), [((3, 14, 9), 1), ((3, 200, 9, 20, 14, 30), 3), ((3, 1, 2, 4, 5), 1)]
)
def test_batch_mates_change_no_answer(server, check, counts, runs):
    texts = list(map(words, counts))
    alone, before = check(server.ask(texts[0]), texts[0]), work(server)
    with server.paused():
        connections = list(map(server.ask, texts))
    together, *_ = map(check, connections, texts)
    assert (work(server) - before).tolist() == [1, len(texts), runs]
    assert np.linalg.norm(together - alone) <= TOLERANCE / 3


@pytest.mark.parametrize("kind", MALFORMED)
def test_a_malformed_request_costs_its_batch_nothing(server, check, kind):
    """It is answered while the worker stands still."""
    body, headers, expected = MALFORMED[kind]
    before = work(server)
    with server.paused():
        first = server.ask(words(3))
        status, refusal = answer(server.send(body, headers))
        second = server.ask(words(4))
    assert status == expected and 0 < len(refusal["detail"]) < 200
    check(first, words(3))
    check(second, words(4))
    assert (work(server) - before).tolist() == [1, 2, 1]


@pytest.mark.parametrize(("missing", "texts"), [(0, 3), (5, 2)], ids=["after its request", "within it"])
def test_a_client_that_disconnects_disturbs_nobody(server, check, missing, texts):
    before, body = work(server), json.dumps({"text": words(5)}).encode()
    with server.paused():
        first = server.ask(words(3))
        leaving = server.send(body[: len(body) - missing], JSON | {"Content-Length": str(len(body))})
        server.stats()
        leaving.close()
        second = server.ask(words(4))
    check(first, words(3))
    check(second, words(4))
    assert (work(server) - before).tolist() == [1, texts, 1]


def test_no_request_builds_a_program(server, check):
    texts = [words(count) for count in np.random.default_rng(0).integers(1, 70, 40)] + [words(250)] * 2
    before = work(server)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda text: check(server.ask(text), text), texts))
    batches, embedded, _ = work(server) - before
    assert embedded == len(texts) and len(texts) / MAX_BATCH <= batches < len(texts)
    assert server.stats()["session"]["programs_built"] == SHAPES


def test_it_listens_on_loopback_alone(server):
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    held = {link.resolve().name for pid in server.processes() for link in Path(f"/proc/{pid}/fd").iterdir()}
    listening = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held]
    assert listening == [f"0100007F:{server.port:04X}"]


def test_it_does_not_spin_while_idle(server):
    before = server.cpu_seconds()
    time.sleep(3)
    assert server.cpu_seconds() - before < 0.5


def test_the_load_test_reports_each_number_of_clients(server, tmp_path):
    before = work(server)
    with Example(tmp_path, "load_test", "--port", server.port, "--seconds", 1, "--json") as load:
        assert load.end(600) == 0, load.log
    rows = json.loads(load.log)["rows"]
    assert [(row["clients"], row["errors"], row["programs_built"]) for row in rows] == [
        (clients, 0, 0) for clients in (1, 8, 64)
    ]
    assert sum(row["requests"] for row in rows) == (work(server) - before)[1]
    assert rows[0]["mean_batch"] == 1 < rows[2]["mean_batch"] <= MAX_BATCH
    assert all(0 < row["p50_ms"] <= row["p99_ms"] and row["requests_per_second"] > 0 for row in rows)
