"""Stream an answer from SmolLM2-135M-Instruct, as `ep-cuda chat` does for a model of your own.

python -m ep_cuda.examples.chat [--provider NAME] [--model PATH] [--tokens N] [PROMPT ...]
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import ep_cuda
from ep_cuda.examples import common, export
from ep_cuda.generation.chat import Chat, show, tokenizer_near

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Why is the sky blue?"


def find_tokenizer(model: Path | None) -> Path:
    """The model's own, or else SmolLM2's."""
    if model and (own := tokenizer_near(model)):
        return own
    common.download(REPOSITORY, "tokenizer_config.json")  # it has the chat template
    return Path(common.download(REPOSITORY, "tokenizer.json"))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common.parser_for("chat", "Stream text from a language model.")
    parser.add_argument("prompt", nargs="*", type=common.valid_text, metavar="PROMPT")
    parser.add_argument(
        "--model",
        type=Path,
        metavar="PATH",
        help=f"an ONNX decoder with a cache, and its tokenizer.json beside it (default: {REPOSITORY})",
    )
    parser.add_argument("--tokens", type=int, default=128, metavar="N", help="at most (default: 128)")
    options = parser.parse_intermixed_args(arguments)
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    if options.model and not options.model.is_file():
        parser.error(f"{options.model} is not a file")
    try:
        chat = Chat(find_tokenizer(options.model))
        model = options.model or export.exported(REPOSITORY)
        session = common.open_session(str(model), options.provider)
        print(f"Device: {session.device_name}", file=sys.stderr)
        question = {"role": "user", "content": " ".join(options.prompt) or PROMPT}
        for piece in chat.answer(session, [question], max_new_tokens=options.tokens, temperature=0):
            show(piece)
        print()
    except (ImportError, ep_cuda.Error) as error:
        return common.report_failure(error)
    except (KeyboardInterrupt, BrokenPipeError):  # the reader has had enough
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
