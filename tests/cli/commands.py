"""Runs the command in this process, as a shell would."""

import json

from typer.testing import CliRunner

from ep_cuda.cli.app import app


def invoke(*arguments):
    """The result has exit_code, stdout and stderr."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def document(*arguments, status=0):
    """What the command prints with --json, which must be strictly valid."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    result = invoke(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout, parse_constant=refuse)
