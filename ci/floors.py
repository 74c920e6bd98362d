"""Prints pip constraints that pin each dependency to the oldest version that pyproject.toml allows."""

import re
import sys
import tomllib
from pathlib import Path


def floors(pyproject: str) -> list[str]:
    project = tomllib.loads(pyproject)["project"]
    extras = project["optional-dependencies"].values()
    requirements = [*project["dependencies"], *(requirement for extra in extras for requirement in extra)]
    matches = (re.match(r"([\w.-]+)[^;]*>=\s*([\w.]+)", requirement) for requirement in requirements)
    return sorted({f"{match[1]}=={match[2]}" for match in matches if match})


if __name__ == "__main__":
    print(*floors(Path(sys.argv[1]).read_text(encoding="utf-8")), sep="\n")
