"""What ep-cuda requires, what is installed, and the commands that change it in this very environment.

Commands name the dependencies themselves, so they hold whether ep-cuda came from a clone, a wheel or a URL.
"""

import importlib.util
import re
import shlex
import shutil
import sys
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

_CHECKOUT = Path(__file__).parents[3]
_CUPY = re.compile(r"(amd-)?cupy(-cuda\d+x?|-rocm-[-\d]+)?")


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^-\w.]", requirement)[0]).lower()


def requirements(extra: str | None = None) -> list[str]:
    """Our own, or those that an extra adds."""
    if (_CHECKOUT / "kernels").is_dir() and (_CHECKOUT / "pyproject.toml").is_file():
        project = tomllib.loads((_CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        return list(project["optional-dependencies"][extra] if extra else project["dependencies"])
    lines = metadata.requires("ep-cuda") or ()
    if extra:
        return [line.partition(";")[0] for line in lines if f'extra == "{extra}"' in line]
    return [line for line in lines if "extra ==" not in line]


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def cupy_packages() -> list[str]:
    """They all write the same folder, so only one can work."""
    names = {name_of(found.name or "") for found in metadata.distributions()}
    return sorted(filter(_CUPY.fullmatch, names))


def install(wanted: Iterable[str], *options: str) -> list[str]:
    return _pip("install", *options, *wanted)


def reinstall(requirement: str) -> list[str]:
    """The version that is there, and nothing else; or, where there is none, a suitable one."""
    name = name_of(requirement)
    if version := installed(name):
        return install([f"{name}=={version}"], "--force-reinstall", "--no-deps")
    return install([requirement])


def uninstall(names: Iterable[str]) -> list[str]:
    pips, commands = [], []
    for name in names:
        if (metadata.distribution(name).read_text("INSTALLER") or "").strip() == "conda":
            commands.append(shlex.join(["conda", "remove", "-y", "-p", sys.prefix, name, f"{name}-core"]))
        else:
            pips.append(name)
    return commands + (_pip("uninstall", *pips) if pips else [])


def _has_pip() -> bool:
    return importlib.util.find_spec("pip") is not None


def _pip(verb: str, *arguments: str) -> list[str]:
    has_pip = _has_pip()
    if not has_pip and shutil.which("uv"):
        return [shlex.join(["uv", "pip", verb, "--python", sys.executable, *arguments])]
    python = shlex.quote(sys.executable)
    command = f"{python} -m pip {verb}{' -y' * (verb == 'uninstall')} {shlex.join(arguments)}"
    return [command] if has_pip else [f"{python} -m ensurepip", command]
