"""Serve MiniLM's embeddings over HTTP, with dynamic batching.

python -m ep_cuda.examples.server [--provider NAME] [--port N] [--host ADDRESS] [--max-batch N]
"""

import os
import sys
from collections.abc import Sequence

from ep_cuda.examples import common


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common.parser_for("server", "Serve MiniLM's embeddings at POST /embed.")
    add = parser.add_argument
    add("--port", type=common.port, default=8000, metavar="N", help="(default: 8000)")
    add(
        "--host",
        choices=("127.0.0.1", "0.0.0.0", "::"),  # all that LitServe takes
        default="127.0.0.1",
        help="the last two let other machines in (default: 127.0.0.1)",
    )
    add("--max-batch", type=common.count, default=32, metavar="N", help="requests in a batch (default: 32)")
    options = parser.parse_args(arguments)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        import tokenizers  # noqa: F401  # only the worker uses it, and would miss it later

        from ep_cuda.examples.server.api import serve
    except ImportError as error:
        return common.report_failure(error, "server")
    return serve(options.provider, options.host, options.port, options.max_batch)


if __name__ == "__main__":
    sys.exit(main())
