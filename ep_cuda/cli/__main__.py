"""`python -m ep_cuda.cli`, for a checkout that is not installed."""

from ep_cuda.cli.app import app

app(prog_name="ep-cuda")
