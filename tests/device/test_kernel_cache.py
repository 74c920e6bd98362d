"""The disk cache, among real processes and other users."""

import errno
import fcntl
import os
import signal
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import ep_cuda
from ep_cuda.device import cache
from ep_cuda.device.cache import cache_directory, cache_key, open_folder, read_entry, write_entry

SERVICE, STRANGER = 54321, 54322  # users without a line in /etc/passwd
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
PRELUDE = """
import os, resource, signal
from ep_cuda.device.cache import cache_directory, cache_key, read_entry, write_entry
def key(n): return cache_key("nvrtc", str(n))
def become(user):
    os.chdir(os.environ["FOLDER"])  # the folders above it are closed to others
    os.setgroups([]), os.setgid(user), os.setuid(user)
"""


def key(n):
    return cache_key("nvrtc", str(n))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EP_CUDA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("EP_CUDA_CACHE_MB", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def process(folder):
    def run(code, status=0):
        folder.parent.chmod(0o755)
        environment = os.environ | {"FOLDER": str(folder.parent), "PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
        root = Path(ep_cuda.__file__).parent.parent
        done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout.split()

    return run


def test_it_is_private_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        write_entry(key(0), b"code")
    finally:
        os.umask(umask)
    assert (mode(folder), mode(folder / key(0)), read_entry(key(0))) == (0o700, 0o600, b"code")


@pytest.mark.parametrize("loose", [0o777, 0o770, 0o1777])
def test_a_directory_that_others_can_write_supplies_nothing_but_holds_a_private_folder(folder, loose):
    write_entry(key(0), b"theirs")
    folder.chmod(loose)
    assert read_entry(key(0)) is None
    write_entry(key(0), b"ours")
    assert (read_entry(key(0)), mode(folder / f"user-{os.geteuid()}")) == (b"ours", 0o700)


@pytest.mark.parametrize("planted", ["loose", "link"])
def test_the_private_folder_cannot_be_planted(folder, tmp_path, planted):
    write_entry(key(0), b"theirs")
    theirs = folder.rename(tmp_path / "theirs")
    folder.mkdir()
    folder.chmod(0o777)
    private = folder / f"user-{os.geteuid()}"
    if planted == "link":
        private.symlink_to(theirs)
    else:
        theirs.rename(private).chmod(0o777)
    write_entry(key(1), b"ours")
    assert (read_entry(key(0)), names(private)) == (None, {key(0)})


def test_an_entry_that_others_can_write_is_replaced(folder):
    write_entry(key(0), b"theirs")
    (folder / key(0)).chmod(0o666)
    assert read_entry(key(0)) is None
    write_entry(key(0), b"ours")
    assert read_entry(key(0)) == b"ours"


@as_root
@pytest.mark.parametrize("owned", [".", key(0)])
def test_what_another_user_owns_is_not_read(folder, owned):
    write_entry(key(0), b"theirs")
    os.chown(folder / owned, STRANGER, STRANGER)
    assert read_entry(key(0)) is None


@as_root
def test_a_service_reads_what_root_shared_though_it_cannot_write(folder, process):
    write_entry(key(0), b"shared")
    with open_folder() as opened:
        cache.share(opened)
    write_entry(key(1), b"private")
    printed = process(f"""
        become({SERVICE})
        os.environ["EP_CUDA_CACHE_DIR"] = "cache"
        write_entry(key(2), b"refused")
        print(*(read_entry(key(n)) for n in range(3)))
    """)
    assert (printed, names(folder)) == (["b'shared'", "None", "None"], {key(0), key(1)})


@as_root
def test_a_user_without_a_home_gets_a_temporary_folder(folder, process):
    folder.mkdir()
    folder.chmod(0o1777)
    printed = process(f"""
        become({SERVICE})
        os.environ.clear()
        os.environ["TMPDIR"] = "cache"
        write_entry(key(0), b"code")
        print(read_entry(key(0)))
    """)
    assert (printed, mode(folder / f"ep-cuda-{SERVICE}")) == (["b'code'"], 0o700)


def test_cupy_imports_though_no_home_can_be_written(folder, process, monkeypatch):
    folder.touch()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)
    assert (
        int(process("from ep_cuda.device.compiler import nvrtc_version; print(nvrtc_version()[0])")[0]) >= 12
    )


def test_the_place_never_depends_on_the_working_directory(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("EP_CUDA_CACHE_DIR", "~/kernels")  # as a Dockerfile's ENV leaves it
    assert cache_directory() == Path("/home/someone/kernels")
    monkeypatch.setenv("EP_CUDA_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache_directory() == Path("/home/someone/.cache/ep-cuda")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, good: path.write_bytes(b""),
        lambda path, good: path.write_bytes(good[:-1]),
        lambda path, good: path.write_bytes(good[:40] + b"!" + good[41:]),
        lambda path, good: path.write_bytes(bytes(len(good))),
        lambda path, good: os.mkfifo(path),
        lambda path, good: path.symlink_to(path),
    ],
    ids=["empty", "truncated", "altered", "zeros", "pipe", "loop"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    write_entry(key(0), b"code" * 9)
    good = (folder / key(0)).read_bytes()
    (folder / key(0)).unlink()
    damage(folder / key(0), good)
    assert read_entry(key(0)) is None
    write_entry(key(0), b"code" * 9)
    assert read_entry(key(0)) == b"code" * 9


def test_the_least_recently_used_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("EP_CUDA_CACHE_MB", "0.01")
    (folder / "models").mkdir(parents=True)
    folder.chmod(0o700)
    others = ["notes.txt", "download.partial", "a" * 64 + ".bin", f"{key(0)}.bak", f"models/{key(0)}"]
    for name in others:
        (folder / name).write_bytes(bytes(20_000))
        os.utime(folder / name, (0, 0))
    for n in range(10):
        write_entry(key(n), bytes(968))
        os.utime(folder / key(n), (n + 1, n + 1))
    assert read_entry(key(0))
    write_entry(key(10), bytes(968))
    assert [n for n in range(11) if not (folder / key(n)).exists()] == [1, 2]
    assert all((folder / name).exists() for name in others)


def test_one_process_never_exceeds_the_limit_and_seldom_lists_the_folder(folder, monkeypatch):
    monkeypatch.setenv("EP_CUDA_CACHE_MB", "0.1")
    listings, list_entries = [], cache.list_entries
    monkeypatch.setattr(cache, "list_entries", lambda *f: listings.append(f) or list_entries(*f))
    for n in range(400):
        write_entry(cache_key(("nvrtc", "emulator", "emulator-runtime", "tuning")[n % 4], str(n)), bytes(500))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 100_000
    assert len(names(folder)) > 160
    assert len(listings) < 25


@pytest.mark.parametrize("limit", ["0", "0.001"])
def test_what_exceeds_the_limit_is_not_stored_and_evicts_nothing(folder, monkeypatch, limit):
    write_entry(key(0), b"code")
    monkeypatch.setenv("EP_CUDA_CACHE_MB", limit)
    write_entry(key(1), bytes(1000))
    assert (names(folder), read_entry(key(0))) == ({key(0)}, b"code")


@pytest.mark.parametrize("limit", ["2G", "-1", "nan", "inf"])
def test_a_bad_limit_is_named(folder, monkeypatch, limit):
    monkeypatch.setenv("EP_CUDA_CACHE_MB", limit)
    with pytest.raises(ep_cuda.Error, match=f"EP_CUDA_CACHE_MB.*{limit}"):
        write_entry(key(0), b"code")


def test_a_kill_during_a_write_keeps_the_old_entry_and_the_next_process_cleans_up(folder, process):
    write_entry(key(0), b"old")
    dying = """
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        write_entry(key(0), bytes(100_000))
    """
    process(dying, -signal.SIGXFSZ)
    (leftover,) = names(folder) - {key(0)}
    assert ((folder / leftover).stat().st_size, read_entry(key(0))) == (5000, b"old")
    process("write_entry(key(1), b'new')")
    assert names(folder) == {key(0), key(1)}


def test_a_write_under_way_is_no_leftover(folder):
    folder.mkdir(0o700)
    locked, not_yet_locked, old = (folder / f"{key(n)}.{'0' * 16}.partial" for n in range(3))
    not_yet_locked.touch()
    old.touch()
    os.utime(old, (0, 0))
    locked.write_bytes(b"half")
    with locked.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        write_entry(key(3), b"code")
    assert names(folder) == {locked.name, not_yet_locked.name, key(3)}


def test_a_disk_that_fills_up_in_mid_write_is_no_error_and_keeps_nothing(folder, process):
    printed = process("""
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        write_entry(key(0), bytes(100_000))
        write_entry(key(1), bytes(200))  # fails only when flushed
        print(read_entry(key(0)), read_entry(key(1)))
    """)
    assert (printed, names(folder)) == (["None", "None"], set())


def test_processes_that_write_read_and_evict_at_once_see_only_whole_entries(folder, process, monkeypatch):
    monkeypatch.setenv("EP_CUDA_CACHE_MB", "1")
    hits = process("""
        import multiprocessing, random
        from ep_cuda.device.cache import store_entry
        def churn(seed):
            hits = 0
            for n in random.Random(seed).choices(range(40), k=300):
                payload, found = bytes([n]) * 50_000, read_entry(key(n))
                assert found in (None, payload)
                hits += found is not None
                store_entry(key(n), payload)
            return hits
        with multiprocessing.get_context("fork").Pool(6) as pool:
            print(sum(pool.map(churn, range(6))))
    """)
    assert int(hits[0]) > 300
    assert names(folder) < {key(n) for n in range(40)}
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 1_600_000


SESSIONS = """
import multiprocessing, numpy as np, onnx.parser, ep_cuda
from ep_cuda.device.progress import observing
model = onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
)
def negate(n):
    seen = []
    with observing(seen.append):
        (y,) = ep_cuda.InferenceSession(model, "emulator").run(None, {"x": np.float32([n, 1])})
    assert y.tolist() == [-n, -1]
    return seen[-1].builds
def builds_of(processes):
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        return sum(pool.map(negate, range(processes)))
"""


def test_sessions_that_start_together_on_a_cold_cache_agree_and_leave_it_warm_and_private(folder, process):
    cold, warm = process(SESSIONS + "os.umask(0); print(builds_of(2), builds_of(1))")
    assert int(cold) > 0 == int(warm)
    assert {(path.suffix, mode(path)) for path in folder.iterdir()} == {
        (kind, 0o600) for kind in (".nvrtc", ".emulator", ".emulator-runtime")
    }


@pytest.mark.full
def test_a_session_rebuilds_every_damaged_entry_and_needs_no_cache(folder, process, monkeypatch):
    count = process(SESSIONS + "print(builds_of(1))")
    for path in folder.iterdir():
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    assert process(SESSIONS + "print(builds_of(1), builds_of(1))") == [*count, "0"]
    monkeypatch.setenv("EP_CUDA_CACHE_DIR", str(path / "below a file"))
    assert process(SESSIONS + "print(builds_of(1))") == count


@pytest.mark.parametrize(
    "code", [errno.EROFS, errno.EACCES, errno.ENOSPC, errno.EDQUOT], ids=errno.errorcode.get
)
def test_a_disk_that_refuses_every_change_still_serves_what_it_has(folder, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    write_entry(key(0), b"code")
    monkeypatch.setenv("EP_CUDA_CACHE_MB", "0.00005")  # so that it must evict, too
    with monkeypatch.context() as patch:
        real_open = os.open
        patch.setattr(
            os, "open", lambda p, f, *a, **k: (refuse if f & os.O_CREAT else real_open)(p, f, *a, **k)
        )
        for name in ("mkdir", "unlink", "utime", "replace"):
            patch.setattr(os, name, refuse)
        write_entry(key(1), b"more")
        assert (read_entry(key(0)), read_entry(key(1)), names(folder)) == (b"code", None, {key(0)})
