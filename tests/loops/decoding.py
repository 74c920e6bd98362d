"""Decoding loops as programs for onnxruntime write them. They run on onnxruntime and on ep_cuda.ort."""

import numpy as np

from tests.loops import exports


def with_numpy(ort, session, feeds, shapes):
    return dict(zip(shapes, session.run(list(shapes), feeds), strict=True))


def with_values(ort, session, feeds, shapes):
    """The run allocates the presents on the device, and they are bound as the next pasts."""
    binding = session.io_binding()
    for name, fed in feeds.items():
        (binding.bind_cpu_input if isinstance(fed, np.ndarray) else binding.bind_ortvalue_input)(name, fed)
    for name in shapes:
        binding.bind_output(name, "cpu" if name in ("logits", "y") else "cuda")
    session.run_with_iobinding(binding)
    return dict(zip(shapes, binding.get_outputs(), strict=True))


def with_addresses(ort, session, feeds, shapes):
    """As optimum does: the caller allocates all tensors on the device, and binds their addresses."""
    binding, make = session.io_binding(), ort.OrtValue
    inputs = dict(feeds)
    if "use_cache_branch" in inputs:  # the host reads it, which a device that only counts would not allow
        binding.bind_cpu_input("use_cache_branch", inputs.pop("use_cache_branch"))
    inputs |= {n: make.ortvalue_from_numpy(x, "cuda") for n, x in inputs.items() if isinstance(x, np.ndarray)}
    outputs = {n: make.ortvalue_from_shape_and_type(shape, np.float32, "cuda") for n, shape in shapes.items()}
    for values, bind in (inputs, binding.bind_input), (outputs, binding.bind_output):
        for name, value in values.items():
            bind(name, "cuda", 0, value.element_type(), value.shape(), value.data_ptr())
    session.run_with_iobinding(binding)
    return outputs


STYLES = {"NumPy": with_numpy, "OrtValues": with_values, "addresses": with_addresses}


def decode(ort, session, style, name, tokens, mask, encoded=None, source=None):
    """Feeds optimum's merged decoder a prompt, and then the other `tokens` one by one. Yields the outputs."""
    ports = {port.name: port.shape for port in session.get_inputs()}
    pasts = {n: n.replace("past_key_values", "present") for n in ports if n.startswith("past")}
    batch, (_, heads, _, size) = len(tokens), ports[next(iter(pasts))]
    caches = dict.fromkeys(pasts, np.empty((batch, heads, 0, size), np.float32))
    positions, start = (mask.cumsum(1) - 1) * mask, 0
    for stop in range(exports.PROMPT_LENGTHS[name], tokens.shape[1] + 1):
        feeds = caches | {
            "input_ids": tokens[:, start:stop],
            "attention_mask": mask[:, :stop],
            "position_ids": positions[:, start:stop],
            "encoder_hidden_states": encoded,
            "encoder_attention_mask": source and source.get("attention_mask"),
            "use_cache_branch": np.array([start > 0]),
        }
        wanted = {past: present for past, present in pasts.items() if not (start and "encoder" in past)}
        shapes = {"logits": (batch, stop - start, exports.VOCABULARY)} | {
            present: (batch, heads, encoded.shape[1] if "encoder" in present else stop, size)
            for present in wanted.values()
        }
        outputs = style(ort, session, {port: feeds[port] for port in ports}, shapes)
        caches, start = caches | {past: outputs[present] for past, present in wanted.items()}, stop
        yield outputs


def on_host(value):
    return value if isinstance(value, np.ndarray) else value.numpy()


def programs_of(session):
    native = session._engine.session if hasattr(session, "_engine") else session
    return len(native._executor.programs.segments)


def compiled_late(device, steps):
    """Runs a loop, and counts the kernels that it needs after its second token."""
    counts = [len(device.functions) for _ in steps]
    return counts[-1] - counts[1]
