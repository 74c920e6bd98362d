"""The decoders of llama.py in plain float32: with torch on the GPU, or else with NumPy."""

import importlib
from typing import Any

import numpy as np

from bench.harness.checks import CheckError
from bench.harness.rig import Rig
from bench.harness.rows import not_installed
from bench.models.decoders import EPSILON
from bench.models.llama import Weights
from ep_cuda.core.dtypes import Array

_COLUMNS_AT_ONCE = 16384  # of a matrix in float32


class Oracle:
    def __init__(self, rig: Rig, weights: Weights) -> None:
        self._rig, self._weights = rig, weights
        self._xp: Any = np if not_installed("torch") else importlib.import_module("torch")
        self._is_on_gpu = self._xp is not np and not rig.rehearsal and self._xp.cuda.is_available()

    def require_greedy(self, prompts: Array, sequels: Array, tolerance: float) -> None:
        """Each token must be the likeliest after those before it, but for a near tie.

        Its logit may fall short by `tolerance` times the standard deviation of the logits.
        """
        xp = self._xp
        with self._rig.turn(quiet=False):
            logits = self.logits(np.concatenate([prompts, sequels[:, :-1]], axis=1), sequels.shape[1])
            chosen = logits[self._place(np.arange(sequels.size)), self._place(sequels.ravel())]
            worst = float(xp.amax(xp.amax(logits, axis=-1) - chosen) / logits.std())
            del logits
            if self._is_on_gpu:
                xp.cuda.empty_cache()
        if not worst <= tolerance:
            raise CheckError(f"a chosen token's logit is off by {worst:.3g}, and {tolerance} is allowed")

    def logits(self, tokens: Array, last: int) -> Any:
        """A row for each of the `last` positions of each sequence."""
        xp, llama, windows = self._xp, self._weights.llama, self._weights.windows
        config, (batch, length), half = llama.config, tokens.shape, llama.config.width // 2
        if self._is_on_gpu:
            xp.backends.cuda.matmul.allow_tf32 = False
        pools = {name: self._place(pool) for name, pool in self._weights.pools.items()}
        cos, sin = (self._place(wave[:length].astype(np.float32)) for wave in llama.waves())
        mask = self._place(np.triu(np.full((length, length), -np.inf, np.float32), 1))
        norms = iter(llama.norms())

        def floats(x: Any) -> Any:
            return x.astype(np.float32) if xp is np else x.float()

        def norm(x: Any) -> Any:
            gain = floats(windows[next(norms)].of(pools))
            return x / xp.sqrt((x * x).mean(-1)[..., None] + EPSILON) * gain

        def linear(x: Any, name: str) -> Any:
            matrix, parts = windows[name].of(pools), []
            if not llama.is_quantised:
                return x @ floats(matrix)
            for first in range(0, len(matrix), _COLUMNS_AT_ONCE):
                rows = slice(first, first + _COLUMNS_AT_ONCE)
                codes = floats(xp.stack([matrix[rows] & 15, matrix[rows] >> 4], -1))
                scales = floats(windows[f"{name}.scales"].of(pools)[rows])
                parts.append(x @ ((codes - 8) * scales[..., None, None]).reshape(len(codes), -1).T)
            return xp.concatenate(parts, -1)

        def rotate(x: Any) -> Any:
            a, b = x[..., :half], x[..., half:]
            return xp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        def attend(packed: Any) -> Any:
            heads = packed.reshape(batch, length, -1, config.width).swapaxes(1, 2)
            q, k, v = (
                part.reshape(batch, config.cache_heads, -1, length, config.width)
                for part in (
                    rotate(heads[:, : config.heads]),
                    rotate(heads[:, config.heads : -config.cache_heads]),
                    heads[:, -config.cache_heads :],
                )
            )
            scores = q @ k.swapaxes(-1, -2) * config.width**-0.5 + mask
            shares = xp.exp(scores - xp.amax(scores, axis=-1)[..., None])
            mixed = (shares @ v / shares.sum(-1)[..., None]).reshape(batch, config.heads, length, -1)
            return mixed.swapaxes(1, 2).reshape(batch, length, -1)

        x = floats(windows["embed_tokens"].of(pools)[self._place(tokens)])
        for layer in (f"layers.{n}" for n in range(config.layers)):
            mixed = attend(linear(norm(x), f"{layer}.self_attn.qkv_proj"))
            x = x + linear(mixed, f"{layer}.self_attn.o_proj")
            normal = norm(x)
            gate, up = (linear(normal, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
            x = x + linear(gate / (1 + xp.exp(-gate)) * up, f"{layer}.mlp.down_proj")
        return linear(norm(x[:, -last:]), "lm_head").reshape(batch * last, -1)

    def _place(self, array: Array) -> Any:
        if self._xp is np:
            return array
        return self._xp.from_numpy(array).to("cuda" if self._is_on_gpu else "cpu")
