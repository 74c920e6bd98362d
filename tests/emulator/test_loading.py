"""Refusals at translation, the compiler, and the caches."""

import ctypes
import re
import subprocess
import sys

import numpy as np
import pytest

from ep_cuda.core.errors import CompileError
from ep_cuda.device.emulator import EmulatorDevice, FaultKind, UnsupportedPtxError, native
from ep_cuda.device.emulator.toolchain import RUNTIME_DIRECTORY, Toolchain
from ep_cuda.device.emulator.translate.parser import parse
from ep_cuda.device.kernel import CompiledKernel
from tests.emulator.harness import load, output, run


def foreign(body, directives="", before=""):
    ptx = f""".version 8.0
    .target sm_80
    .address_size 64
    {before}
    .visible .entry kernel(.param .u64 out) {directives}
    {{
      .reg .b32 %r<4>; .reg .b64 %rd<2>; .reg .pred p;
      ld.param.u64 %rd1, [out];
      {body}
      ret;
    }}"""
    return CompiledKernel("foreign", "kernel", ptx)


def test_foreign_ptx_with_scopes_that_reuse_names(either):
    body = """mov.b32 %r1, 010; mov.b32 %r2, 0;
    { .reg .b32 x; mov.b32 x, 2; again: add.s32 %r2, %r2, x; setp.lt.s32 p, %r2, %r1; @p bra again; }
    { .reg .b32 %r1; mov.b32 %r1, 0x1E; again: add.s32 %r2, %r2, 10; setp.ge.s32 p, %r2, %r1; @!p bra again; }
    @p st.global.v2.b32 [%rd1], {%r1, %r2};"""
    result = output(2, np.int32)
    run(either, either.load_compiled(foreign(body)), 1, 1, result)
    assert result.array.tolist() == [8, 38]


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        (foreign("tcgen05.fence::before_thread_sync;"), "tcgen05.fence"),
        (foreign("add.sideways.s32 %r1, %r1, 1;"), "modifier .sideways"),
        (foreign("prmt.b32.f4e %r1, %r1, %r1, 1;"), "modifier .f4e"),
        (foreign("cp.reduce.async.bulk.global.shared::cta.add.u32 [%rd1], [%r1], 16;"), "cp.reduce"),
        (foreign("", directives=".explicitcluster"), ".explicitcluster"),
        (foreign("mov.u32 %r1, %clock;"), "%clock"),
        (foreign("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%r1}, {%r1}, {%r1}, {%r1};"), "m8n8k4"),
        (foreign("", directives=".reqnctapercluster 2, 2"), ".reqnctapercluster"),
        (foreign("", before=".global .texref picture;"), ".texref"),
        (foreign("call vprintf;", before=".extern .func vprintf();"), "vprintf"),
        (foreign("call self;", before=".func self() { call self; ret; }"), "recursive call of self"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(unchecked, kernel, named):
    with pytest.raises(UnsupportedPtxError) as caught:
        unchecked.load_compiled(kernel)
    assert named in str(caught.value)


def test_a_missing_compiler_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(CompileError, match=r"needs a C\+\+ compiler.*Install g\+\+"):
        EmulatorDevice()
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(CompileError, match="CXX names absent"):
        EmulatorDevice()


def test_a_compiler_that_fails_is_explained(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(CompileError, match="false could not build foreign"):
        EmulatorDevice().load_compiled(foreign(""))


def test_devices_share_loaded_code():
    text = "__global__ void kernel() {}"
    device = EmulatorDevice()
    assert load(device, text) is load(device, text)
    assert load(device, text).native is load(EmulatorDevice(), text).native


def test_a_warm_load_neither_parses_nor_compiles():
    load(EmulatorDevice(), "__global__ void kernel(int* out) { *out = 7; }")
    script = """
from ep_cuda.device.emulator import EmulatorDevice, builder, toolchain
from tests.emulator.harness import output, run
builder.parse = toolchain.Toolchain.build = None
result = output(1, "int32")
run(EmulatorDevice(), "__global__ void kernel(int* out) { *out = 7; }", 1, 1, result)
print(result.array[0])
"""
    root = __file__.rpartition("/tests/")[0]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "7\n"


def test_the_compiler_lays_the_shared_structs_out_as_ctypes_does():
    facts = []
    for name in ("Block", "Report", "Counts", "Region", "Launch", "TensorMap"):
        struct = getattr(native, name)
        facts.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        facts += [
            f"__builtin_offsetof({name}, {x}) == {getattr(struct, x).offset}" for x, _ in struct._fields_
        ]
    asserts = "".join(f"static_assert({fact});" for fact in facts)
    assert Toolchain().build("the structs", f'#include "launch.h"\nusing namespace ep_emulator;{asserts}', [])


def test_a_field_that_the_header_lacks_is_refused():
    with pytest.raises(AttributeError, match="frame_size"):
        native.Launch(frame_size=16)


def test_the_runtime_names_only_kinds_of_fault_that_exist():
    text = "".join(path.read_text() for path in RUNTIME_DIRECTORY.iterdir())
    named = set(re.findall(r'"([a-z]+(?:-[a-z]+)+|misaligned|deadlock|trap)"', text))
    assert named == set(FaultKind) - {"invalid-launch", "invalid-capture", "freed-memory"}


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/any/where/gemm/mma.cu", "gemm/mma.cu"),
        ("/conv/mma.cu", "conv/mma.cu"),
        ("/any/where/mma.cu", "mma.cu"),
        ("/any/gemm/Snake.cu", "Snake.cu"),
        ("/Snake.cu", "Snake.cu"),
    ],
)
def test_only_a_bundled_file_is_named_with_its_folder(path, name):
    ptx = foreign(".loc 1 7 1\n trap;", before=f'.file 1 "{path}"').ptx
    assert str(parse(ptx).instructions[1].source()[0]) == f"{name}:7"
