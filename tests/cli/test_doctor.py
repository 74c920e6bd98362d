"""The doctor's conclusions about made-up machines and packages, and its child process for real."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

import ep_cuda
from ep_cuda.cli.common.worker import Worker, WorkerError, describe
from ep_cuda.cli.doctor import installer, probes
from ep_cuda.cli.doctor.machine import Machine, inspect_machine
from ep_cuda.device.cache import cache_key, write_entry
from ep_cuda.device.compiler import nvrtc_version
from tests.cli.commands import document, invoke
from tests.cli.fake_driver import build_driver
from tests.mocks.mock_cupy import OUT_OF_MEMORY, MockCuda

HOST = Machine(("ubuntu", "debian"), has_card=True, module_version="580.65.06", has_device_files=True)
H100 = {"name": "H100", "arch": "sm_90", "multiprocessors": 132, "memory_bytes": 80 << 30}
P100 = {"name": "P100", "arch": "sm_60", "multiprocessors": 56, "memory_bytes": 16 << 30}
CUDA13 = {"cupy-cuda13x": "14.2.0", "nvidia-cuda-nvrtc": "13.0.88", "nvidia-cuda-runtime": "13.0.96"}
CUDA12 = {
    "cupy-cuda12x": "14.2.0",
    "nvidia-cuda-nvrtc-cu12": "12.9.86",
    "nvidia-cuda-runtime-cu12": "12.9.79",
}
BINDINGS = "cuda-bindings"


@pytest.fixture
def world(monkeypatch, tmp_path):
    """A healthy machine, until a test changes it. An answer that is an exception is raised."""
    world = SimpleNamespace(machine=HOST, requires={}, installers={})
    world.packages = CUDA13 | {installer.name_of(line): "99" for line in installer.requirements()}
    world.packages |= {BINDINGS: "12.9.4", "ml-dtypes": "0.6.0"}
    world.answers = {
        "driver": {"cuda": [13, 0], "status": 0, "cards": [H100], "library": "/usr/lib/libcuda.so.580"},
        "cupy": {"version": "14.2.0", "cuda": [13, 0]},
        "nvrtc": {"version": [13, 0], "archs": ["sm_75", "sm_90"], "library": "/lib/libnvrtc.so.13"},
        "headers": {"version": [13, 0], "directory": "/include"},
    }
    ours = {extra: installer.requirements(extra) for extra in (None, "cuda12", "cuda13")}

    def discover(name=None, **_):
        for package, version in world.packages.items():
            if name is None or installer.name_of(name) == package:
                folder = tmp_path / f"{package}.dist-info"
                folder.mkdir(exist_ok=True)
                needs = "".join(f"Requires-Dist: {line}\n" for line in world.requires.get(package, ()))
                (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n{needs}")
                (folder / "INSTALLER").write_text(world.installers.get(package, "pip"))
                yield metadata.Distribution.at(folder)

    def call(_, probe, *arguments):
        answer = world.answers.get((probe, *arguments), world.answers.get(probe))
        if isinstance(answer, Exception):
            raise answer
        return answer(*arguments) if callable(answer) else answer

    monkeypatch.setattr(metadata.Distribution, "discover", discover)
    monkeypatch.setattr(installer, "requirements", lambda extra=None: ours[extra])
    monkeypatch.setattr(installer, "_has_pip", lambda: True)
    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr("ep_cuda.cli.doctor.checks.inspect_machine", lambda: world.machine)
    monkeypatch.setenv("EP_CUDA_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "EP_CUDA_CACHE_MB", "CXX"):
        monkeypatch.delenv(name, raising=False)
    return world


def only(name, status="problem", *options):
    """The one check that complains."""
    report = document("doctor", *options, status=int(status == "problem"))
    complaints = {
        n: c["status"] for n, c in report["checks"].items() if c["status"] in ("problem", "warning")
    }
    assert (complaints, report["ok"]) == ({name: status}, status != "problem"), report["checks"]
    return SimpleNamespace(**report["checks"][name])


def pip_calls(check):
    """Each command's verb, and the packages that it names."""
    calls = [shlex.split(command) for command in check.commands]
    assert all(words[:3] == [sys.executable, "-m", "pip"] for words in calls)
    return [(words[3], {installer.name_of(w) for w in words[4:] if w[0] != "-"}) for words in calls]


def use_cuda12(world):
    world.packages = {k: v for k, v in world.packages.items() if k not in CUDA13} | CUDA12
    world.answers["cupy"]["cuda"] = world.answers["nvrtc"]["version"] = [12, 9]
    world.answers["headers"]["version"] = [12, 9]


def test_a_healthy_machine(world):
    result = invoke("doctor")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "No problems.")
    assert "0: H100, sm_90, 132 multiprocessors, 80 GiB" in result.stdout
    assert "580.65.06 for CUDA 13.0" in result.stdout


@pytest.mark.parametrize("driver", [[12, 0], [13, 0], [14, 1]], ids=str)
def test_cuda_12s_packages_suit_later_drivers_too(world, driver):
    use_cuda12(world)
    world.answers["driver"]["cuda"] = driver
    assert document("doctor")["ok"]


@pytest.mark.parametrize(("driver", "extra"), [([12, 4], CUDA12), ([13, 0], CUDA13), ([14, 0], CUDA13)])
def test_a_missing_extra_is_chosen_by_the_driver(world, driver, extra):
    world.packages = {k: v for k, v in world.packages.items() if k not in CUDA13}
    world.answers["driver"]["cuda"] = driver
    assert pip_calls(only("cupy")) == [("install", {*extra, BINDINGS})]


def test_cuda_13s_packages_under_an_older_driver_are_all_replaced(world):
    world.answers["driver"]["cuda"] = [12, 4]
    assert pip_calls(only("cupy")) == [("uninstall", set(CUDA13)), ("install", {*CUDA12, BINDINGS})]


def test_a_newer_nvrtc_beside_the_right_one_is_removed(world):
    use_cuda12(world)
    world.packages["nvidia-cuda-nvrtc"] = "13.0.88"
    world.answers["driver"]["cuda"], world.answers["nvrtc"]["version"] = [12, 4], [13, 0]
    assert pip_calls(only("nvrtc"))[0] == ("uninstall", {"nvidia-cuda-nvrtc"})


@pytest.mark.parametrize("version", [None, "12.6.0", "13.0.3"])
def test_bindings_that_are_missing_old_or_newer_than_the_driver(world, version):
    use_cuda12(world)
    world.answers["driver"]["cuda"] = [12, 4]
    del world.packages[BINDINGS]
    world.packages |= {BINDINGS: version} if version else {}
    (command,) = only("bindings").commands
    asked = Requirement(shlex.split(command)[-1])
    assert (asked.name, "12.9.4" in asked.specifier, "13.0.3" in asked.specifier) == (BINDINGS, True, False)


def test_a_session_names_an_nvrtc_that_is_newer_than_the_driver(monkeypatch):
    MockCuda().install(monkeypatch).driver_version = 1000 * nvrtc_version()[0] - 960
    with pytest.raises(ep_cuda.Error, match=r"NVRTC .* cannot load.*ep-cuda doctor"):
        probes.launch("cuda", 0)


@pytest.mark.parametrize(
    "present",
    [
        {"cupy-cuda13x": "14.2.0", "cupy-cuda12x": "14.2.0"},
        {"cupy-cuda13x": "14.2.0", "cupy": "14.0.0"},
        {"cupy-cuda11x": "13.6.0"},
        {"cupy-rocm-7-0": "14.0.0"},
        {"cupy-cuda13x": "13.6.0"},
    ],
    ids="+".join,
)
def test_the_wrong_cupy_or_two_are_removed_first(world, present):
    del world.packages["cupy-cuda13x"]
    world.packages |= present | {"cupy-xarray": "0.1"}
    assert pip_calls(only("cupy")) == [("uninstall", set(present)), ("install", {*CUDA13, BINDINGS})]


def test_what_conda_installed_conda_removes(world):
    world.packages["cupy"], world.installers["cupy"] = "14.0.0", "conda\n"
    assert [command.split()[0] for command in only("cupy").commands[:2]] == ["conda", sys.executable]


@pytest.mark.parametrize("uv", ["/bin/uv", None])
def test_an_environment_without_pip(world, monkeypatch, uv):
    monkeypatch.setattr(installer, "_has_pip", lambda: False)
    monkeypatch.setattr(installer.shutil, "which", lambda name: uv)
    del world.packages["cupy-cuda13x"]
    expected = f"uv pip install --python {sys.executable} " if uv else f"{sys.executable} -m ensurepip"
    assert only("cupy").commands[0].startswith(expected)


def test_a_version_is_asked_for_within_everyones_bounds(world):
    world.requires["cupy-cuda13x"] = ["numpy<2.6,>=2.0", 'scipy>=1; extra == "all"']
    check = only("cupy")
    assert check.summary == "cupy-cuda13x needs numpy<2.6,>=2.0, but 99 is installed."
    (ours,) = (each for each in map(Requirement, installer.requirements()) if each.name == "numpy")
    (asked,) = map(Requirement, shlex.split(check.commands[0])[4:])
    assert (asked.name, asked.specifier) == ("numpy", ours.specifier & "<2.6,>=2.0")
    world.packages["onnx"] = "1.17.0"
    assert pip_calls(only("packages")) == [("install", {"onnx"})]


def test_a_wheels_requirements_keep_the_markers_that_name_no_extra(monkeypatch, tmp_path):
    lines = ["a>=1", 'a<2; python_version < "3.12"', 'b>=3; extra == "cuda13"', 'c; extra == "ray"']
    monkeypatch.setattr(installer, "_CHECKOUT", tmp_path)
    monkeypatch.setattr(metadata, "requires", lambda _: lines)
    assert (installer.requirements(), installer.requirements("cuda13")) == (lines[:2], ["b>=3"])


def test_a_missing_package_that_no_session_imports_is_a_warning(world):
    del world.packages["pillow"]
    assert pip_calls(only("packages", "warning")) == [("install", {"pillow"})]


@pytest.mark.parametrize(
    ("probe", "name", "package"),
    [
        (("load", "onnx"), "packages", "onnx==99"),
        (("load", "cuda.bindings.driver"), "bindings", "cuda-bindings==12.9.4"),
        ("nvrtc", "nvrtc", "nvidia-cuda-nvrtc==13.0.88"),
        ("headers", "headers", "nvidia-cuda-runtime==13.0.96"),
    ],
)
def test_a_damaged_package_is_installed_again_as_it_was(world, probe, name, package):
    world.answers[probe] = WorkerError("it broke")
    check = only(name)
    assert "it broke" in check.summary
    assert check.commands[0].endswith(f"install --force-reinstall --no-deps {package}")


@pytest.mark.parametrize("change", [{"version": [12, 4]}, {"archs": ["sm_75"]}], ids=["old", "no target"])
def test_an_nvrtc_that_is_too_old(world, change):
    world.answers["nvrtc"] |= change
    assert pip_calls(only("nvrtc")) == [("install", {"nvidia-cuda-nvrtc"})]


def test_headers_that_are_missing_or_of_another_cuda(world):
    del world.packages["nvidia-cuda-runtime"]
    world.answers["headers"]["version"] = [11, 8]
    assert pip_calls(only("headers", "warning")) == [("install", {"nvidia-cuda-runtime"})]
    world.answers["headers"] = None
    assert pip_calls(only("headers")) == [("install", {"nvidia-cuda-runtime"})]


@pytest.mark.parametrize(
    ("machine", "said", "command"),
    [
        (Machine(container="docker", has_card=True), "container", "docker run --gpus all"),
        (Machine(container="kubernetes"), "container", "nvidia.com/gpu=1"),
        (Machine(container="docker", has_device_files=True), "libcuda", "CAPABILITIES=compute"),
        (Machine(("ubuntu", "debian"), has_card=True), "No NVIDIA driver", "apt install nvidia-driver-580"),
        (Machine(("rocky", "rhel", "fedora"), has_card=True), "No NVIDIA driver", "dnf install"),
        (Machine(("debian",), module_version="535.1"), "is loaded", "apt install libcuda1"),
        (Machine(("ubuntu",), is_wsl=True), "No NVIDIA driver", "wsl --shutdown"),
    ],
)
def test_a_missing_driver(world, machine, said, command):
    world.machine, world.answers["driver"] = machine, None
    check = only("driver")
    assert said in check.summary
    assert command in check.commands[0]


def test_without_a_card_no_driver_is_advised_and_no_gpu_passes(world):
    world.machine, world.answers["driver"] = Machine(("ubuntu",)), None
    check = only("driver")
    assert (check.commands, "emulator" in check.advice) == ([], True)
    checks = document("doctor", "--no-gpu")["checks"]
    assert [name for name, check in checks.items() if check["status"] != "ok"] == ["driver", "card", "launch"]


@pytest.mark.parametrize(
    ("change", "command"),
    [
        ({"cuda": [11, 4]}, "sudo apt install nvidia-driver-580-open"),
        ({"status": 34, "library": "/cuda/stubs/libcuda.so"}, "export LD_LIBRARY_PATH='/a b:/cuda/compat'"),
        ({"status": 804, "library": "/cuda/compat/libcuda.so"}, "export LD_LIBRARY_PATH='/a b:/cuda/stubs/'"),
        ({"status": 803}, "sudo reboot"),
        ({"status": 802}, "sudo systemctl restart nvidia-fabricmanager"),
        ({"status": 999}, "sudo modprobe -r nvidia_uvm"),
        ({"status": 304}, "nvidia-smi"),
    ],
)
def test_a_driver_that_is_old_or_does_not_start(world, monkeypatch, change, command):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/a b:/cuda/stubs/:/cuda/compat")
    world.answers["driver"] |= change
    assert only("driver").commands[0] == command


@pytest.mark.parametrize(
    ("visible", "change", "command"),
    [
        ("", {}, "unset CUDA_VISIBLE_DEVICES"),
        ("7", {}, "unset CUDA_VISIBLE_DEVICES"),
        ("0", {"container": "podman", "has_device_files": False}, "podman run --device"),
        ("0", {"may_open_devices": False}, "sudo usermod"),
        ("0", {"module_version": None, "has_device_files": False}, "sudo modprobe nvidia"),
        (None, {}, "nvidia-smi"),
    ],
)
def test_a_driver_that_offers_no_card(world, monkeypatch, visible, change, command):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    world.machine = replace(HOST, **change)
    world.answers["driver"] |= {"status": 100, "cards": []}
    assert only("card").commands[0].startswith(command)


def test_cards_that_are_old_absent_or_misnamed(world, monkeypatch):
    world.answers["driver"]["cards"] = [P100, H100]
    assert only("card").commands == ["ep-cuda doctor --device-id 1"]
    assert document("doctor", "--device-id", 1)["ok"]
    assert "There is no GPU 2" in only("card", "problem", "--device-id", 2).advice
    world.answers["driver"]["cards"] = [P100]
    assert "sm_75" in only("card").advice
    world.answers["driver"]["cards"] = [H100]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,\x1b[2J")
    assert "lists more" in only("card", "warning").advice
    assert "\x1b" not in invoke("doctor").stdout


def test_the_launch_is_captured_and_replayed_and_its_failures_are_told_apart(world, monkeypatch):
    def launch(provider, device_id):
        try:
            with monkeypatch.context() as patch:
                patch.delenv("EP_CUDA_CACHE_DIR")
                return probes.launch(provider, device_id) if provider == "cuda" else None
        except ep_cuda.Error as error:
            raise WorkerError(describe(error)) from None

    cuda, calls = MockCuda().install(monkeypatch), []
    cuda.before_call, world.answers["launch"] = calls.append, launch
    assert document("doctor")["checks"]["launch"]["status"] == "ok"
    assert {"launchKernel", "cuGraphAddKernelNode", "graphLaunch"} <= set(calls)
    cuda.before_call = lambda _: cuda.failures.update(streamCreateWithFlags=OUT_OF_MEMORY)  # also on a retry
    assert only("launch").commands[0].startswith("nvidia-smi --query-compute-apps")
    cuda.before_call, cuda.failures = calls.append, {}
    monkeypatch.setattr(cuda, "graphLaunch", lambda *_: None)
    assert "wrong numbers" in only("launch").summary


def test_the_cache(world, monkeypatch, tmp_path):
    write_entry(key := cache_key("nvrtc", "code"), b"code")
    assert document("doctor")["checks"]["cache"]["facts"]["entries"] == 1
    (tmp_path / "cache" / key).chmod(0o666)
    assert only("cache", "warning").commands[0].endswith("ep-cuda cache clear")
    monkeypatch.setenv("EP_CUDA_CACHE_DIR", str(tmp_path / "cache" / key))
    assert "Not a directory" in only("cache", "warning").summary
    monkeypatch.setenv("EP_CUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("EP_CUDA_CACHE_MB", "2G")
    assert only("cache").commands == ["unset EP_CUDA_CACHE_MB"]


def test_a_check_that_fails_itself_stops_no_other(world):
    world.answers["nvrtc"] = {}
    assert "KeyError" in only("nvrtc").summary


def test_what_the_system_says(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    files = {
        "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06 \n",
        "sys/bus/pci/devices/0000:17:00.0/vendor": "0x10de\n",
        "sys/bus/pci/devices/0000:17:00.0/class": "0x030200\n",
        "run/.containerenv": "",
        "dev/nvidiactl": "",
    }
    assert replace(inspect_machine(tmp_path), family=()) == Machine()
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert replace(inspect_machine(tmp_path), family=HOST.family) == replace(HOST, container="podman")


def test_the_child_reads_a_driver_and_outlives_its_crashes_and_hangs(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_driver(tmp_path)))
    monkeypatch.setenv("FAKE_CUDA", "12040")
    child = Worker(probes.__name__, 120)
    monkeypatch.setenv("FAKE_STATUS", "-1")
    with pytest.raises(WorkerError, match=r"died \(Killed\). last words"):
        child.call("driver")
    monkeypatch.setenv("FAKE_STATUS", "-2")
    with monkeypatch.context() as patch, pytest.raises(WorkerError, match="no answer"):
        patch.setattr(child, "timeout", 0.5)
        child.call("driver")
    monkeypatch.setenv("FAKE_STATUS", "0")
    found = child.call("driver")
    child.close()
    cards = [H100 | {"name": "New"}, P100 | {"name": "Old"}]
    assert found == {"cuda": [12, 4], "status": 0, "cards": cards, "library": str(tmp_path / "libcuda.so.1")}


def run_doctor(*options, before=None):
    path = filter(None, [before, Path(ep_cuda.__file__).parent.parent])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, "-m", "ep_cuda.cli", "doctor", "--json", *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout)["checks"]


def test_this_very_installation_is_healthy():
    status, checks = run_doctor("--no-gpu")
    assert (status, checks["emulator"]["status"]) == (0, "ok"), checks
    assert checks["nvrtc"]["facts"]["version"] == list(nvrtc_version())
    assert Path(checks["headers"]["facts"]["directory"], "cuda_fp16.h").is_file()


@pytest.mark.gpu
def test_this_very_gpu_is_healthy():
    status, checks = run_doctor()
    assert (status, checks["launch"]["status"]) == (0, "ok"), checks


@pytest.mark.parametrize(
    ("module", "code"),
    [("numpy", "import os; os.kill(os.getpid(), 9)"), ("typer", "raise AttributeError('no click')")],
    ids=["numpy", "typer"],
)
def test_it_starts_whatever_is_broken(tmp_path, module, code):
    (tmp_path / f"{module}.py").write_text(code)
    status, checks = run_doctor("--no-gpu", before=tmp_path)
    assert (status, checks["cache"]["status"] != "skipped") == (1, True)
    assert checks["packages"]["summary"].startswith(f"{module} cannot be imported")
