"""Writes docs/op-table.md from the registry: python -m tests.op_table"""

import itertools
from collections import defaultdict
from pathlib import Path

import onnx

from ep_cuda.core.dtypes import ONNX_DTYPES, STORABLE, ValueType
from ep_cuda.registry.op import NEWEST_OPSET
from ep_cuda.registry.table import declarations, entries

PATH = Path(__file__).parent.parent / "docs" / "op-table.md"
OLDEST_OPSET = 7
# The only standard ops that may run on the CPU whatever their types.
TEXT_AND_IMAGES = {"ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"}
HEADER = f"""# Op table

Generated from the registry by `python -m tests.op_table`, for opsets {OLDEST_OPSET} to {NEWEST_OPSET}.

The dtypes are those of an op's first input that the opset allows and the device runs, followed by those of
its first output where that has a type of its own. No op runs on the device for strings or complex numbers.

| group | dtypes |
| --- | --- |
"""
GROUPS = {
    "floats": ["float16", "float32", "float64"],
    "integers": [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)],
    "wide integers": ["int32", "int64", "uint32", "uint64"],
    "float8": ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"],
}


def allowed_dtypes(schema, formal):
    constraints = {rule.type_param_str: rule.allowed_type_strs for rule in schema.type_constraints}
    texts = " ".join(constraints.get(formal.type_str, [formal.type_str]))
    return {dtype for dtype in ONNX_DTYPES.values() if str(ValueType(dtype)) in texts} & STORABLE


def schemas():
    """{name: {opset: schema}} of the standard domain."""
    found = defaultdict(dict)
    for name in sorted({s.name for s in onnx.defs.get_all_schemas_with_history() if not s.domain}):
        for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1):
            if onnx.defs.has(name, opset) and not (schema := onnx.defs.get_schema(name, opset)).deprecated:
                found[name][opset] = schema
    return found


def entries_for(schema):
    return [
        op
        for op in entries().get((schema.domain, schema.name), ())
        if op.since <= schema.since_version <= op.until
    ]


def spelled(dtypes):
    names, words = {dtype.name for dtype in dtypes}, []
    for group, members in GROUPS.items():
        if names.issuperset(members):
            names.difference_update(members)
            words.append(group)
    return ", ".join(words + sorted(names))


def support(schema):
    """The cells for dtypes and notes."""
    ops, output = entries_for(schema), schema.outputs[0]
    results = spelled(allowed_dtypes(schema, output))
    if not ops and schema.name != "Constant":  # constants become weights
        return "", "CPU"
    notes = "in place" if ops and ops[0].may_inplace else ""
    if not schema.inputs:
        return f"to {results}", notes
    dtypes = spelled(allowed_dtypes(schema, schema.inputs[0]) & {d for op in ops for d in op.dtypes[0]})
    return dtypes if output.type_str == schema.inputs[0].type_str else f"{dtypes}; to {results}", notes


def table():
    lines = [f"| {group} | {', '.join(members)} |" for group, members in GROUPS.items()]
    lines += ["", "| op | opsets | dtypes | notes |", "| --- | --- | --- | --- |"]
    for name, versions in schemas().items():
        cells = {opset: support(schema) for opset, schema in versions.items()}
        for (dtypes, notes), run in itertools.groupby(cells, cells.get):
            first, *later = run
            lines.append(f"| {name} | {first}{f'-{later[-1]}' if later else ''} | {dtypes} | {notes} |")
    lines += ["", "## Ops that ONNX does not define", "", "| op | domain | attributes | refused |"]
    lines.append("| --- | --- | --- | --- |")
    for (domain, name), found in sorted(declarations().items()):
        attributes, refused = ", ".join(found.attributes), ", ".join(found.unsupported)
        lines.append(f"| {name} | {domain or 'ai.onnx'} | {attributes} | {refused} |")
    return HEADER + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PATH.write_text(table(), encoding="utf-8")
