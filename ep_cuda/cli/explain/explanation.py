"""A report, printed for people: the whole in a few tables, or every item."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ep_cuda.cli.common.output import abbreviate, say, show_table
from ep_cuda.cli.explain.refusals import classify_refusal
from ep_cuda.cli.explain.wording import PLACES, ending
from ep_cuda.executor.report.placement import NodePlacement
from ep_cuda.executor.report.profile import short_name
from ep_cuda.executor.report.report import Report, decisions, describe_conditionals, describe_work

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)
_Facts = Mapping[str, Any]
_MOST_ROWS = 12
_MOST_OPS = 5
_QUOTED = re.compile("'[^']*'")  # the names in which the reasons of repeated layers differ


def conditions(inputs: Iterable[_Facts], facts: _Facts) -> Iterator[str]:
    """The runs that the program is for."""
    forms = ["{name} {type}{shape}".format_map(entry) for entry in inputs]
    yield f"Inputs: {abbreviate(forms, 6) or 'none'}."
    if lengths := facts["cache_lengths"]:
        yield "One program serves caches of {:,} to {:,} rows.".format(*lengths)


def show_explanation(report: Report, facts: _Facts, notes: Sequence[str], everything: bool) -> None:
    for line in notes:
        say(line)
    _show_figures(facts)
    segments, nodes = report._segments, facts["nodes"]
    found = [decision for segment in segments for decision in decisions(segment)]
    taken = [decision for decision in found if decision.taken is not None]
    refused = [decision for decision in found if decision.taken is None]

    def table(title: str, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        if rows:
            say()
            say(title, "bold")
            shown = rows if everything else rows[:_MOST_ROWS]
            numbers = [header for header, cell in zip(headers, rows[0], strict=True) if isinstance(cell, int)]
            cells = [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in shown]
            show_table(headers, cells, numbers)
            if len(shown) < len(rows):
                say(f"and {len(rows) - len(shown):,} more", "dim")

    places = _grouped(nodes, lambda node: node["placement"])
    table(
        f"Nodes: {len(nodes):,}",
        ("nodes", "where", "ops"),
        [
            (len(group), words, _tally(node["op_type"] for node in group))
            for where, words in PLACES.items()
            if (group := places.get(where))
        ],
    )
    on_cpu = _grouped(places.get(NodePlacement.CPU, ()), lambda node: (node["op_type"], node["reason"]))
    table(
        "On the CPU",
        ("nodes", "op", "why", "such as"),
        [(len(group), *key, group[0]["node"]) for key, group in on_cpu.items()],
    )
    table(
        f"Segments: {len(segments):,}",
        ("segment", "launches", "at its end"),
        [(n, len(s.launches), ending(s)) for n, s in enumerate(segments, 1) if len(segments) > 1],
    )
    fusions = _grouped(facts["fusions"], lambda fusion: (_chain(fusion["op_types"]), _families(fusion)))
    table(
        f"Fusions: {len(facts['fusions']):,}",
        ("times", "ops", "kernel"),
        [(len(group), *key) for key, group in fusions.items()],
    )
    unfused = _grouped(facts["refused_fusions"], lambda x: (x["fusion"], _QUOTED.sub("", x["reason"])))
    table(
        f"Not fused: {len(facts['refused_fusions']):,}",
        ("times", "fusion", "such as", "why"),
        [
            (len(group), group[0]["fusion"], group[0]["node"], group[0]["reason"])
            for group in unfused.values()
        ],
    )
    table(
        f"In place: {len(taken):,}",
        ("outputs", "op", "bytes", "such as"),
        [
            (len(group), op_type, sum(d.buffer.nbytes for d in group), group[0].node.name)
            for op_type, group in _grouped(taken, lambda decision: decision.node.op_type).items()
        ],
    )
    kinds = _grouped(refused, lambda decision: classify_refusal(reason for _, reason in decision.refusals))
    table(
        f"Not in place: {len(refused):,}",
        ("outputs", "why", "such as"),
        [(len(group), f"{kind.title}. {kind.advice}", group[0].node.name) for kind, group in kinds.items()],
    )
    if not everything:
        say()
        say("--all lists every launch, node and decision, and --html FILE draws them.", "dim")
        return
    launches = list(enumerate(facts["launches"], 1))
    table(
        "Launches", ("#", "kernel", "nodes"), [(n, x["kernel"], ", ".join(x["nodes"])) for n, x in launches]
    )
    table(
        "Their order and work",
        ("#", "after", "grid", "block", "FLOPs", "bytes"),
        [
            (n, _numbers(x["after"]), _sizes(x["grid"]), _sizes(x["block"]), x["flops"], x["bytes"])
            for n, x in launches
        ],
    )
    for title, key, headers in (
        ("Each node", "nodes", ("node", "op", "placement", "because")),
        ("Each refused fusion", "refused_fusions", ("node", "op", "fusion", "why")),
        ("Outputs in place", "inplace", ("node", "op", "overwrites", "with")),
        ("Outputs not in place", "refused_inplace", ("node", "op", "why")),
    ):
        table(title, headers, [tuple(record.values()) for record in facts[key]])


def _show_figures(facts: _Facts) -> None:
    say()
    say(f"Launches: {len(facts['launches']):,}")
    for line in describe_work(facts["launches"]):
        say(line)
    say(f"Weights: {facts['weight_bytes']:,} bytes")
    say(f"Arena: {facts['arena_bytes']:,} bytes, of which {facts['live_bytes']:,} are live at the peak")
    say(f"Waits for the device before the end: {facts['host_syncs']:,}")
    for line in describe_conditionals(facts["conditionals"]):
        say(line)


def _numbers(indices: Sequence[int]) -> str:
    """People count launches from 1."""
    return abbreviate([str(index + 1) for index in indices], _MOST_OPS)


def _sizes(sizes: Sequence[int]) -> str:
    return " x ".join(str(size) for axis, size in enumerate(sizes) if not axis or max(sizes[axis:]) > 1)


def _grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """The largest group first."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(sorted(groups.items(), key=lambda pair: -len(pair[1])))


def _tally(op_types: Iterable[str]) -> str:
    counts = Counter(op_types).most_common()
    return abbreviate([f"{count:,} {op_type}" for op_type, count in counts], _MOST_OPS)


def _chain(op_types: Collection[str]) -> str:
    return ", ".join(op if n == 1 else f"{n} {op}" for op, n in Counter(op_types).items())


def _families(fusion: _Facts) -> str:
    return ", ".join(dict.fromkeys(short_name(kernel) for kernel in fusion["kernels"]))
