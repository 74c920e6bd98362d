"""Greedy generation: by onnxruntime, and on a device that only counts."""

import numpy as np
import onnxruntime

import ep_cuda
from ep_cuda.device.recording import RecordingDevice
from tests.harness import session_on


def ours(session, prompts, count, **options):
    return ep_cuda.generate(session, prompts, max_new_tokens=count, **options).tokens()


def onnxruntimes(model, prompts, count):
    """Each prompt goes alone, so no padding can have a say."""
    oracle = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [port.name for port in oracle.get_inputs()]
    ports = [port for port in oracle.get_inputs() if len(port.shape) == 4]
    dtype = np.float16 if ports[0].type == "tensor(float16)" else np.float32

    def sequel(prompt):
        text, past = list(prompt), 0
        cache = [np.empty((1, port.shape[1], 0, port.shape[3]), dtype) for port in ports]
        for _ in range(count):
            feeds = {port.name: rows for port, rows in zip(ports, cache, strict=True)} | {
                "input_ids": np.int64([text[past:]]),
                "attention_mask": np.ones((1, len(text)), np.int64),
                "position_ids": np.arange(past, len(text))[None],
            }
            logits, *cache = oracle.run(None, {name: feeds[name] for name in names})[: 1 + len(ports)]
            past = len(text)
            text.append(int(logits[0, -1].argmax()))
        return text[len(prompt) :]

    return list(map(sequel, prompts))


def costs_of_a_thousand_tokens(model, **options):
    """The model's launches for a token, the programs, and the kernels compiled after the first two tokens."""
    device = RecordingDevice()
    session = session_on(device, model, cpu_fallback=False, **options)
    compiled = []
    for _ in ep_cuda.generate(session, range(9), max_new_tokens=1 + 1000):
        compiled.append(len(device.functions))
    *_, step = programs = session._executor.programs.segments._segments.values()
    return len(step.launches), len(programs), compiled[-1] - compiled[1]
