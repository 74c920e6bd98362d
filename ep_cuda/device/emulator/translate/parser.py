"""PTX text to a Module. Directives that are not understood are refused."""

import math
import re
from pathlib import PurePath

from ep_cuda.device.emulator.faults import SourceLine, UnsupportedPtxError
from ep_cuda.device.emulator.translate.ptx import (
    TYPE_BITS,
    Instruction,
    Label,
    Module,
    Register,
    Routine,
    Scope,
    Variable,
    literal_bits,
)
from ep_cuda.device.kernel import KERNEL_DIRECTORY

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"')
_STATEMENT = re.compile(
    r"""\s*(?:
      (?P<location>\.loc\s[^\n]*)
    | (?P<inert>\.(?:version|target|file)\s[^\n]* | \.address_size\s+64 | \.section\s+\.debug_\w+\s*\{[^}]*\}
        | \.pragma\s+"(?:nounroll|used_bytes_mask[^"]*|enable_smem_spilling)"\s*;)
    | (?P<brace>[{}])
    | (?P<label>[\w$]+)\s*:(?!:)
    | (?P<routine>(?:\.(?:visible|weak|extern)\s+)?\.(?:entry|func)\b[^{;]*[{;])
    | (?P<declaration>\.[^;]*);
    | (?:@(?P<guard>!?[\w%$]+)\s+)?(?P<mnemonic>[a-z][\w.:]*)(?P<operands>[^;]*);
    | (?P<unknown>\S+)
    )""",
    re.VERBOSE,
)
_ROUTINE = re.compile(
    r"\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{;]*)"
)
_VARIABLE = re.compile(
    r"(?:\.(?:visible|weak|extern)\s+)?\.(?P<space>global|const|shared|local|param)\s+"
    r"(?:\.align\s+(?P<alignment>\d+)\s+)?\.(?P<type>[busf]\d+)\s+"
    r"(?:\.ptr\s*(?:\.global\s*)?(?:\.align\s+\d+\s+)?)?"
    r"(?P<name>[\w$%]+)\s*(?:\[(?P<count>\d*)\])?\s*(?:=\s*\{?(?P<values>[^{}]*)\}?)?"
)
_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+([^.]*)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,]+")
_POSITION = re.compile(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)\s+(\d+)")
# They steer register allocation, which cannot change a result.
_TUNING_DIRECTIVES = ("minnctapersm", "maxnreg", "noreturn")


def parse(text: str) -> Module:
    return _Parser(_COMMENT.sub(lambda match: match[1] or "", text.rstrip("\0"))).run()


def _file_name(path: str) -> str:
    """NVRTC prepends its working directory. A bundled file keeps its family's folder, as in an #include."""
    bundled = PurePath(*PurePath(path).parts[-2:])
    return str(bundled) if not bundled.root and (KERNEL_DIRECTORY / bundled).is_file() else bundled.name


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._files = {number: _file_name(path) for number, path in _FILE.findall(text)}
        self._module = Module()
        self._scope = Scope(0, None)
        self._scope_count = 1
        self._body: list[Instruction | Label] = []
        self._lines: tuple[SourceLine, ...] = ()
        self._lines_at: dict[tuple[str, ...], tuple[SourceLine, ...]] = {}

    def run(self) -> Module:
        for match in _STATEMENT.finditer(self._text):
            if match["mnemonic"]:
                self._add_instruction(match)
            elif match["location"]:
                self._move_to(match["location"])
            elif match["brace"] == "{":
                self._open_scope()
            elif match["brace"] and self._scope.parent:
                self._scope = self._scope.parent
            elif name := match["label"]:
                self._scope.symbols[name] = label = Label(self._scope.new_identifier(name))
                self._body.append(label)
            elif match["routine"]:
                if match["routine"].endswith("{"):
                    self._begin_routine(match["routine"])
            elif match["declaration"]:
                self._declare(match["declaration"].strip())
            elif not match["inert"]:
                raise UnsupportedPtxError(f"the text {match[0].strip()}")
        return self._module

    def _open_scope(self) -> None:
        self._scope = Scope(self._scope_count, self._scope)
        self._scope_count += 1

    def _add_instruction(self, match: re.Match[str]) -> None:
        operands = tuple(_OPERAND.findall("".join(match["operands"].split())))
        site = len(self._module.instructions)
        instruction = Instruction(site, match["mnemonic"], operands, match["guard"], self._scope, self._lines)
        self._module.instructions.append(instruction)
        self._body.append(instruction)

    def _move_to(self, directive: str) -> None:
        """An inlined position names only its caller, whose own caller an earlier .loc gave."""
        position, *callers = _POSITION.findall(directive)
        lines = self._line(position)
        for caller in callers:
            lines += self._lines_at.get(caller) or self._line(caller)
        self._lines_at[position] = lines
        # Line 0 marks code that the compiler merged from several lines.
        self._lines = tuple(line for line in lines if line.line) or self._lines

    def _line(self, position: tuple[str, ...]) -> tuple[SourceLine, ...]:
        return (SourceLine(self._files.get(position[0], "?"), int(position[1])),)

    def _begin_routine(self, header: str) -> None:
        match = _ROUTINE.search(header)
        if match is None:
            raise UnsupportedPtxError(f"the declaration {header}")
        self._open_scope()
        results, parameters = (
            [
                self._declare_variable(text.strip(), of_kernel=match["kind"] == "entry")
                for text in (match[group] or "").split(",")
                if text.strip()
            ]
            for group in ("results", "parameters")
        )
        routine = Routine(match["name"], len(self._module.routines), results, parameters)
        for name, values in re.findall(r"\.(\w+)([^.]*)", match["directives"]):
            sizes = [int(size) for size in re.findall(r"\d+", values)]
            if name == "maxntid":
                routine.max_threads = math.prod(sizes)
            elif name == "reqntid":
                routine.required_block = (*sizes, 1, 1)[:3]
            elif name == "reqnctapercluster":
                if math.prod(sizes[1:]) != 1:
                    raise UnsupportedPtxError("a .reqnctapercluster along y or z")
                routine.cluster_size = sizes[0]
            elif name == "explicitcluster":
                if ".reqnctapercluster" not in match["directives"]:
                    raise UnsupportedPtxError("an .explicitcluster whose size is left to the launch")
            elif name not in _TUNING_DIRECTIVES:
                raise UnsupportedPtxError(f"the directive .{name}")
        self._module.routines[routine.name] = routine
        self._body = routine.body
        self._lines = ()

    def _declare(self, text: str) -> None:
        registers = _REGISTERS.fullmatch(text)
        if registers is None or registers[1] not in TYPE_BITS:
            self._declare_variable(text, of_kernel=False)
            return
        for declared in registers[2].split(","):
            name, _, count = declared.strip().partition("<")
            identifier = self._scope.new_identifier(name)
            if count:
                self._scope.families[name] = (identifier, registers[1], int(count.rstrip(">")))
            else:
                self._scope.symbols[name] = Register(identifier, registers[1])

    def _declare_variable(self, text: str, *, of_kernel: bool) -> Variable:
        match = _VARIABLE.fullmatch(text)
        if match is None or match["type"] not in TYPE_BITS:
            raise UnsupportedPtxError(f"the directive {text[:80]}")
        bits = TYPE_BITS[match["type"]]
        initial = b"".join(
            (literal_bits(value.strip(), match["type"]) % (1 << bits)).to_bytes(bits // 8, "little")
            for value in (match["values"].split(",") if match["values"] else ())
        )
        nbytes = len(initial) if match["count"] == "" else bits // 8 * int(match["count"] or 1)
        space = "local" if match["space"] == "param" and not of_kernel else match["space"]
        variable = Variable(match["name"], space, int(match["alignment"] or bits // 8), nbytes, initial)
        self._scope.symbols[variable.name] = variable
        return variable
