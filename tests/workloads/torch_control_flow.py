"""Modules with loops and branches. Only tests that have torch import this."""

import torch


class Counted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, x, n):
        for _ in range(int(n)):
            x = torch.tanh(self.layer(x)) + x / 2
        return x


class Converging(torch.nn.Module):
    def forward(self, x):
        root, steps = torch.ones_like(x), 0
        while bool((root * root - x.abs()).abs().max() > 1e-3):
            root, steps = (root + x.abs() / root) / 2, steps + 1
        return root, torch.tensor(steps)


class Cell(torch.nn.Module):
    """It reads and writes a row in each iteration."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, x):
        out, state = torch.zeros_like(x), torch.zeros(8)
        for i in range(x.size(0)):
            state = torch.tanh(self.layer(state) + x[i])
            out[i] = state
        return out


class Branching(torch.nn.Module):
    def forward(self, x, n):
        for _ in range(int(n)):
            if bool(x.sum() > 0):  # noqa: SIM108
                x = x - 0.3
            else:
                x = x * 0.5 + 0.2
        return x


class Cond(torch.nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() + 1, lambda x: x.cos() * 2, (x,))


class WhileLoop(torch.nn.Module):
    def forward(self, x, n):
        start = torch.zeros((), dtype=torch.int64)
        return torch.while_loop(lambda i, x: i < n, lambda i, x: (i + 1, x.sin() + 0.1), (start, x))[1]


def export(name, exporter, feeds, path):
    """`name` is that of a class here, or of a recurrent layer."""
    torch.manual_seed(0)
    if name in ("LSTM", "GRU"):
        module = getattr(torch.nn, name)(8, 12, num_layers=2, bidirectional=True, batch_first=True).eval()
    else:
        module = globals()[name]().eval()
    module = torch.jit.script(module) if exporter == "script" else module
    example = tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(module, example, path, input_names=list(feeds), dynamo=exporter == "dynamo")
