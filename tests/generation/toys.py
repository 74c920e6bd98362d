"""Decoders that need few kernels, and whose tokens NumPy can tell."""

import numpy as np

import ep_cuda
from ep_cuda.session import open_device
from tests.harness import session_on
from tests.models import build, declare

WORDS = 61
SAMPLING_TEMPLATES = "rank_tokens", "pick_token"
_SHAPES = {
    "input_ids": ["batch", "tokens"],
    "attention_mask": ["batch", "total"],
    "position_ids": ["batch", "tokens"],
    "past": ["batch", 1, "past", 1],
    "past.state": ["batch", 1],
}
_REMEMBER = """
    number = Cast <to = 1> (input_ids)  new = Unsqueeze(number, odd)
    present = Concat <axis = 2> (past, new)
"""


def opened(provider, model, **options):
    """A session that compiles only what it launches."""
    if provider != "emulator":
        return ep_cuda.InferenceSession(model, provider, **options)
    device = open_device(provider, 0)
    device.compiles_ahead = False
    return session_on(device, model, **options)


def _model(nodes, inputs, outputs, constants, shapes=None):
    examples = {name: np.zeros(0, np.float32 if "past" in name else np.int64) for name in inputs.split()}
    model = build(nodes, examples, outputs, {"odd": [1, 3], **constants}, shapes=_SHAPES | (shapes or {}))
    table = constants["table"]
    model.graph.output[0].CopyFrom(declare("logits", table, ["batch", "tokens", table.shape[1]]))
    return model


def steady(logits):
    """It gives the same logits after every token."""
    nodes = f"{_REMEMBER} zero = Mul(input_ids, none) logits = Gather(table, zero)"
    return _model(nodes, "input_ids past", "logits present", {"none": 0, "table": logits[None]})


def following(successors):
    """Each token follows from the one before."""
    table = np.eye(len(successors), dtype=np.float32)[successors]
    return _model(
        f"{_REMEMBER} logits = Gather(table, input_ids)", "input_ids past", "logits present", {"table": table}
    )


def summing(*, has_state=False, context=10_000, shapes=None):
    """Its token follows from every unmasked one, from the position and from the state. See `sums`."""
    nodes = f"""{_REMEMBER}
        text = Squeeze(present, odd)  is_seen = Cast <to = 1> (attention_mask)  seen = Mul(text, is_seen)
        sum = ReduceSum(seen, second)  place = Gather(places, position_ids)  own = Squeeze(place, third)
        both = Add(sum, own)  whole = Cast <to = 7> ({"all" if has_state else "both"})
        word = Mod(whole, words)  logits = Gather(table, word)
    """
    constants = {"second": [1], "third": [2], "words": WORDS, "table": np.eye(WORDS, dtype=np.float32)}
    constants["places"] = 3 * np.arange(context, dtype=np.float32)[:, None]
    inputs, outputs = "input_ids attention_mask position_ids past", "logits present"
    if has_state:
        nodes += """added = ReduceSum(number, second)  "present.state" = Add("past.state", added)
            all = Add(both, "present.state")"""
        inputs, outputs = f"{inputs} past.state", f"{outputs} present.state"
    return _model(nodes, inputs, outputs, constants, shapes)


def sums(prompt, count, *, has_state=False):
    text = list(prompt)
    for _ in range(count):
        text.append((sum(text) * (1 + has_state) + 3 * (len(text) - 1)) % WORDS)
    return text[len(prompt) :]
