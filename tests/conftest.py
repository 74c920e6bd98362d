"""Which tests run, and on which devices."""

import functools
import os

import pytest

import ep_cuda
from ep_cuda import session
from ep_cuda.device.emulator import EmulatorDevice
from ep_cuda.device.gpu.device import open_gpu
from ep_cuda.device.interface import Device
from ep_cuda.executor import executor
from ep_cuda.executor.compile import precompile
from ep_cuda.executor.tuning import record
from tests import harness
from tests.model_cache.round_trip import RoundTrip

os.environ.setdefault("EP_CUDA_EMULATOR_CHECK", "1")
# Tests replace passes and limits, which no key could tell. Those of the model cache turn it on again.
os.environ["EP_CUDA_CACHE_MODELS"] = "none"

DEVICES = ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def pytest_addoption(parser):
    parser.addoption(
        "--full",
        action="store_true",
        help="also run the sweeps over all dtypes, Triton's PTX and the disassembly",
    )
    parser.addoption("--workloads", action="store_true", help="also run the larger real models")
    parser.addoption("--clients", action="store_true", help="also run other packages on top of ep-cuda")
    parser.addoption("--gpu", action="store_true", help="run only the GPU tests, and fail if there is no GPU")
    parser.addoption(
        "--restored", action="store_true", help="store each model's analysis, and run on what is read back"
    )
    parser.addoption(
        "--cubins", action="store_true", help="only build every op test's kernels for each architecture"
    )


@functools.cache
def why_no_gpu():
    try:
        open_gpu(0)
    except ep_cuda.Error as error:
        return str(error)
    return None


def pytest_configure(config):
    if config.getoption("--gpu") and why_no_gpu():
        raise pytest.UsageError(why_no_gpu())


def pytest_report_header():
    return (
        f"GPU: none, so kernels run on the emulator alone. {why_no_gpu()}"
        if why_no_gpu()
        else f"GPU: {open_gpu(0).name}"
    )


def is_op_test(test):
    return {"check", "provider"} <= set(test.fixturenames)


def pytest_generate_tests(metafunc):
    if is_op_test(metafunc) and metafunc.config.getoption("--cubins"):
        metafunc.parametrize("provider", ["cubins"])
    elif "provider" in metafunc.fixturenames:
        metafunc.parametrize("provider", DEVICES)


def pytest_ignore_collect(collection_path, config):
    """These import the classical extra in order to list their cases."""
    if collection_path.match("classical/exports") and not config.getoption("--workloads"):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        if marks & {"full", "triton", "disassembly"} and not config.getoption("--full"):
            return False
        if "workload" in marks and not config.getoption("--workloads"):
            return False
        if "client" in marks and not config.getoption("--clients"):
            return False
        if config.getoption("--cubins"):
            return is_op_test(item)
        return not why_no_gpu() if "gpu" in marks else not config.getoption("--gpu")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def tuning_records(monkeypatch):
    """Stands for the disk, so that no test sees what another test, or the user, has tuned."""
    entries = {}
    monkeypatch.setattr(record, "read_entry", entries.get)
    monkeypatch.setattr(record, "write_entry", entries.__setitem__)
    return entries


@pytest.fixture(autouse=True)
def emulator_builds_on_demand(request, monkeypatch):
    """The dry runs are planned, but only the sweeps spend time on building kernels that no test launches."""

    def expected(programs, subgraph, device):
        kernels = precompile.expected_kernels(programs, subgraph, device)
        return [] if isinstance(device, EmulatorDevice) else kernels

    if not request.config.getoption("--full"):
        monkeypatch.setattr(executor, "expected_kernels", expected)


@pytest.fixture(autouse=True)
def restored_analyses(request, monkeypatch):
    if request.config.getoption("--restored"):
        monkeypatch.setattr(session, "ModelCache", RoundTrip)


@pytest.fixture
def no_dry_runs(monkeypatch):
    """For models with open sizes, whose kernels for other sizes no test would launch."""
    monkeypatch.setattr(Device, "compiles_ahead", False)


@pytest.fixture
def check(provider):
    """check(model, feeds, expected, ...) on each device. See harness.check."""
    return harness.build_cubins if provider == "cubins" else functools.partial(harness.check, provider)
