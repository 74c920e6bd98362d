"""Imports onnx-ir without SymPy, which takes as long as all of our own modules.

onnx-ir needs it only for arithmetic on its symbolic dimensions, which we never do. While it is imported it
gets a stand-in, which imports the real SymPy as soon as anything is used.
"""

import importlib
import sys
import threading
import types
from typing import Any

# At import, onnx-ir only puts these in a table, to call them later.
_LISTED = frozenset({"Max", "Min", "Mod", "floor", "sqrt"})


class _StandIn(types.ModuleType):
    def __init__(self) -> None:
        super().__init__("sympy")
        self.importer: int | None = threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        if name in _LISTED and self.importer == threading.get_ident():
            return lambda *arguments: getattr(self._real(), name)(*arguments)
        return getattr(self._real(), name)

    def _real(self) -> types.ModuleType:
        self.withdraw()
        return importlib.import_module("sympy")

    def withdraw(self) -> None:
        self.importer = None
        if sys.modules.get("sympy") is self:
            sys.modules.pop("sympy", None)


def import_onnx_ir() -> None:
    if "onnx_ir" in sys.modules:
        return
    importlib.import_module("onnx")  # so that the stand-in is there only for a moment
    stand_in = _StandIn()
    sys.modules.setdefault("sympy", stand_in)
    try:
        importlib.import_module("onnx_ir")
    finally:
        stand_in.withdraw()
