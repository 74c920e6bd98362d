"""What the operating system says of itself and of NVIDIA's hardware."""

import contextlib
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class Machine:
    family: tuple[str, ...] = ()  # the distribution, and those that it is like
    container: str | None = None  # what started it
    is_wsl: bool = False
    has_card: bool = False  # on the PCI bus, with or without a driver
    module_version: str | None = None  # of the loaded kernel module
    has_device_files: bool = False
    may_open_devices: bool = True


def inspect_machine(root: Path = Path("/")) -> Machine:
    family: list[str] = []
    with contextlib.suppress(OSError):
        release = platform.freedesktop_os_release()
        family = [release["ID"], *release.get("ID_LIKE", "").split()]
    containers = {
        "kubernetes": "KUBERNETES_SERVICE_HOST" in os.environ,
        "apptainer": os.path.exists(root / ".singularity.d"),
        "podman": os.path.exists(root / "run/.containerenv"),
        "docker": os.path.exists(root / ".dockerenv"),
    }
    version = re.search(r"\b\d{3}\.\d+(\.\d+)?", _read(root / "proc/driver/nvidia/version"))
    files = [path for path in (root / "dev/nvidiactl", root / "dev/dxg") if os.path.exists(path)]
    return Machine(
        family=tuple(family),
        container=next((name for name, is_it in containers.items() if is_it), None),
        is_wsl="microsoft" in _read(root / "proc/version").lower(),
        has_card=any(
            _read(device / "vendor").startswith(_NVIDIA)
            and _read(device / "class").startswith(_DISPLAY_CLASS)
            for device in root.glob("sys/bus/pci/devices/*")
        ),
        module_version=version[0] if version else None,
        has_device_files=bool(files),
        may_open_devices=all(os.access(path, os.R_OK | os.W_OK) for path in files),
    )


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""
