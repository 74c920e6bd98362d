"""Switches off one condition of the product, by compiling its function again without it."""

import ast
import contextlib
import inspect
import textwrap


def tree_of(function):
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


class _Replacer(ast.NodeTransformer):
    def __init__(self, expression, replacement):
        self._expression, self._replacement, self.count = expression, replacement, 0

    def visit(self, node):
        if isinstance(node, ast.expr) and ast.unparse(node) == self._expression:
            self.count += 1
            return ast.parse(self._replacement, mode="eval").body
        return self.generic_visit(node)


@contextlib.contextmanager
def sabotaged(function, expression, replacement):
    """For all callers, however they imported the function. `expression` is spelled as by ast.unparse."""
    replacer, original = _Replacer(expression, replacement), function.__code__
    module = compile(ast.unparse(replacer.visit(tree_of(function))), "<sabotaged>", "exec")
    if replacer.count != 1:
        raise LookupError(f"{function.__qualname__} has `{expression}` {replacer.count} times, not once.")
    function.__code__ = next(c for c in module.co_consts if getattr(c, "co_name", "") == function.__name__)
    try:
        yield
    finally:
        function.__code__ = original
