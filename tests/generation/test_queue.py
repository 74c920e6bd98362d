"""Steps that are queued ahead, over the mock of CUDA, where work runs as late as CUDA allows."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ep_cuda
from ep_cuda.executor.runtime.backlog import QUEUE_DEPTH
from tests.generation.toys import opened, summing, sums
from tests.mocks.mock_cupy import OUT_OF_MEMORY, UNKNOWN, require
from tests.serving.test_faults import SELECTING

PROMPTS = [[5, 6, 7], [3]]


@pytest.fixture
def session(cuda, monkeypatch):
    monkeypatch.setattr(cuda.device, "compiles_ahead", False)
    return ep_cuda.InferenceSession(summing(has_state=True))


def expected(count, prompts=PROMPTS):
    return [sums(prompt, count, has_state=True) for prompt in prompts]


def started(session, count=12, taken=5):
    steps = ep_cuda.generate(session, PROMPTS, max_new_tokens=count)
    assert [next(steps) for _ in range(taken)] == np.transpose(expected(taken)).tolist()
    return steps


def assert_runs(session, length=3):
    """With the token 1 after `length` others."""
    feeds = {"input_ids": [[1]], "attention_mask": [[1] * (length + 1)], "position_ids": [[length]]}
    feeds |= {"past": np.ones((1, 1, length, 1), np.float32), "past.state": [[length]]}
    assert [session.run(["logits"], feeds)[0].argmax()] == sums([1] * (length + 1), 1, has_state=True)


def test_the_host_stays_ahead_and_waits_only_for_the_token_that_it_yields(cuda, session):
    steps, calls = started(session, 30), []
    cuda.before_call = calls.append
    (stream,) = cuda._all("stream").values()
    backlogs = [len(stream.queue) for _ in itertools.islice(steps, 10)]
    works_of_a_step = backlogs[0] / (QUEUE_DEPTH - 1)
    assert len(set(backlogs)) == 1 and works_of_a_step > 3
    assert set(calls) - set(SELECTING) == {
        *("memcpyAsync", "graphLaunch", "launchKernel", "cuLaunchKernelEx", "eventRecord", "eventSynchronize")
    }


@pytest.mark.parametrize("disturbance", ["a run", "a run that grows the arena", "a fault", "an eviction"])
def test_other_calls_between_the_steps(session, disturbance):
    tokens = []
    for number, step in enumerate(ep_cuda.generate(session, PROMPTS, max_new_tokens=12)):
        tokens.append(step)
        if number % 3:
            continue
        if disturbance == "an eviction":
            session._executor.lock.pool.evict()
        elif disturbance == "a fault":
            with pytest.raises(ep_cuda.Error, match="out of range"):
                assert_runs(session, 10_000)
        else:
            assert_runs(session, 3 if disturbance == "a run" else 900 * (number + 1))
    assert np.transpose(tokens).tolist() == expected(12)


def test_generations_take_turns_with_one_program(session):
    others = [[9, 9, 9], [1]]
    both = zip(*(ep_cuda.generate(session, p, max_new_tokens=8) for p in (PROMPTS, others)), strict=True)
    assert np.transpose([a + b for a, b in both]).tolist() == expected(8, PROMPTS + others)


def test_threads_share_a_session(provider):
    session = opened(provider, summing(has_state=True))

    def work(number):
        prompts = [[number] * (1 + number % 3), [7]]
        for _ in range(2):
            assert ep_cuda.generate(session, prompts, max_new_tokens=12).tokens() == expected(12, prompts)
            assert_runs(session, number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("is_found_by_a_run", [False, True])
def test_a_fault_of_a_queued_step_goes_to_its_own_generation(provider, is_found_by_a_run):
    model = summing(has_state=True, context=9)
    (gather,) = (node for node in model.graph.node if node.name == "place")
    gather.attribute.add(name="axis", i=-2, type=2)  # so that the graph does not show the context
    session, tokens = opened(provider, model), []
    with pytest.raises(ep_cuda.Error, match=r"'place'.*out of range"):
        for step in ep_cuda.generate(session, PROMPTS):
            tokens.append(step)
            if is_found_by_a_run:
                assert_runs(session)
    assert 7 - QUEUE_DEPTH < len(tokens) <= 7 and np.transpose(tokens).tolist() == expected(len(tokens))
    assert ep_cuda.generate(session, PROMPTS, max_new_tokens=7).tokens() == expected(7)


@pytest.mark.parametrize(
    "ending", ["exhausted", "closed", "dropped", "dropped during a call", "session closed"]
)
def test_nothing_is_left(cuda, session, no_collector, ending):
    def evicted():
        session._executor.lock.pool.evict()
        return cuda.held()

    before, steps = evicted(), [started(session)]
    if ending == "exhausted":
        assert steps[0].tokens() == [tokens[5:] for tokens in expected(12)]
    elif ending == "closed":
        steps[0].close()
        assert not list(steps[0])
    elif ending == "dropped":
        steps.clear()
    elif ending == "dropped during a call":
        session._executor.lock.take(lambda *_: steps.clear())
    else:
        session.close()
        with pytest.raises(ep_cuda.Error, match="closed") as kept:
            next(steps[0])
        assert kept.traceback and not cuda.held()
        return
    assert not any(stream.queue for stream in cuda._all("stream").values())
    assert evicted() == before
    assert_runs(session)


def test_a_generation_outlives_the_last_reference_to_its_session(cuda, no_collector, monkeypatch):
    monkeypatch.setattr(cuda.device, "compiles_ahead", False)
    steps = started(ep_cuda.InferenceSession(summing(has_state=True)))
    assert next(steps) == [tokens[5] for tokens in expected(6)]
    del steps
    assert not cuda.held()


@pytest.mark.parametrize("stride", [pytest.param(1, marks=pytest.mark.full), 7])
@pytest.mark.parametrize("trouble", [KeyboardInterrupt, UNKNOWN, OUT_OF_MEMORY])
def test_trouble_at_each_call_in_turn_gives_no_wrong_token(cuda, session, no_collector, trouble, stride):
    releases = ("free", "freeHost", "graphDestroy", "graphExecDestroy", "eventDestroy")
    errors = []
    for doomed in itertools.count(0, stride):
        session._executor.lock.pool.evict()
        numbers, tokens = itertools.count(), []

        def strike(name, numbers=numbers, doomed=doomed):
            if name not in (*SELECTING, *releases) and next(numbers) == doomed:
                if trouble is KeyboardInterrupt:
                    raise trouble
                require(False, trouble)

        cuda.before_call = strike
        try:
            tokens += ep_cuda.generate(session, PROMPTS, max_new_tokens=6)
            assert len(tokens) == 6
        except (ep_cuda.Error, KeyboardInterrupt) as error:
            errors.append(error)
            assert isinstance(error, KeyboardInterrupt) or "GPU 0 failed to" in str(error)
        assert tokens == np.transpose(expected(6)).tolist()[: len(tokens)]
        if next(numbers) <= doomed:
            break
    cuda.before_call = lambda name: None
    assert doomed > 90 and (errors or trouble == OUT_OF_MEMORY)
    session.close()
    assert not cuda.held()
