"""Embed sentences with MiniLM and print how similar they are.

python -m ep_cuda.examples.embed [--provider NAME] [SENTENCE ...]
"""

import argparse
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import ep_cuda

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256  # of a sentence; the rest is cut off
SENTENCES = (
    "A cat is sleeping on the sofa.",
    "A kitten naps on the couch.",
    "The central bank raised interest rates.",
    "Borrowing money has become more expensive.",
)


def download(name: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(REPOSITORY, name)
    except Exception as error:  # the hub's errors, its HTTP client's and the disk's have no common base
        raise ep_cuda.Error(
            f"Could not download {name} of {REPOSITORY}. The first run needs to reach huggingface.co, "
            f"and about 100 MB of disk.\n{error}"
        ) from error


def tokenise(sentences: Sequence[str]) -> dict[str, NDArray[np.int64]]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    tokenizer.enable_padding()  # to the longest sentence, where the file says 128 tokens
    tokenizer.enable_truncation(MOST_TOKENS)
    encodings = tokenizer.encode_batch(list(sentences))
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
    }


def open_session(path: str, provider: str | None) -> ep_cuda.InferenceSession:
    if provider is not None:
        return ep_cuda.InferenceSession(path, provider)
    try:
        return ep_cuda.InferenceSession(path, "cuda")
    except ep_cuda.Error as error:
        print(f"{error}\nUsing the emulator instead.\n", file=sys.stderr)
        return ep_cuda.InferenceSession(path, "emulator")


def embed(session: ep_cuda.InferenceSession, feeds: dict[str, NDArray[np.int64]]) -> NDArray[np.float64]:
    """A unit vector for each sentence: the mean of its tokens' states, without the padding."""
    (states,) = session.run(["last_hidden_state"], feeds)
    mask = feeds["attention_mask"][..., None]
    means = (states * mask).sum(axis=1) / mask.sum(axis=1)
    return np.asarray(means / np.linalg.norm(means, axis=1, keepdims=True))


def print_similarities(sentences: Sequence[str], vectors: NDArray[np.float64]) -> None:
    print("Cosine similarities:")
    print("   " + "".join(f"{number + 1:7}" for number in range(len(sentences))))
    for number, (sentence, row) in enumerate(zip(sentences, vectors @ vectors.T, strict=True)):
        print(f"{number + 1:3}" + "".join(f"{similarity:7.3f}" for similarity in row), "", sentence)


def _valid_text(argument: str) -> str:
    """Bytes that the locale cannot decode arrive as surrogates, which the tokeniser refuses."""
    return argument.encode(errors="replace").decode()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m ep_cuda.examples.embed", description="Compare sentences with MiniLM."
    )
    parser.add_argument("sentences", nargs="*", type=_valid_text, metavar="SENTENCE")
    parser.add_argument(
        "--provider",
        choices=("cuda", "emulator", "cpu"),
        help="use this one or fail (default: cuda if a GPU is usable, else emulator)",
    )
    options = parser.parse_intermixed_args(arguments)
    sentences = options.sentences or SENTENCES
    try:
        feeds = tokenise(sentences)
        session = open_session(download("onnx/model.onnx"), options.provider)
        vectors = embed(session, feeds)
    except ImportError as error:
        print(f'{error}. Install ep-cuda with its "examples" extra.', file=sys.stderr)
        return 1
    except ep_cuda.Error as error:
        print(error, file=sys.stderr)
        return 1
    print(f"Device: {session.device_name}")
    print_similarities(sentences, vectors)
    return 0


if __name__ == "__main__":
    sys.exit(main())
