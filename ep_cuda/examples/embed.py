"""Embed sentences with MiniLM and print how similar they are.

python -m ep_cuda.examples.embed [--provider NAME] [SENTENCE ...]
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ep_cuda
from ep_cuda.examples import common

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256  # of a sentence; the rest is cut off
SENTENCES = (
    "A cat is sleeping on the sofa.",
    "A kitten naps on the couch.",
    "The central bank raised interest rates.",
    "Borrowing money has become more expensive.",
)


def download(name: str) -> str:
    return common.download(REPOSITORY, name)


def load_tokenizer() -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    tokenizer.no_padding()  # the file says 128 tokens
    tokenizer.enable_truncation(MOST_TOKENS)
    return tokenizer


def padded(encodings: Sequence[Any], rows: int, length: int) -> dict[str, NDArray[np.int64]]:
    """Feeds of that shape. Each spare row has one token, so that it has a mean."""
    ids, mask, types = (np.zeros((rows, length), np.int64) for _ in range(3))
    mask[:, 0] = 1
    for row, encoding in enumerate(encodings):
        ids[row, : len(encoding)], mask[row, : len(encoding)] = encoding.ids, 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


def tokenise(sentences: Sequence[str]) -> dict[str, NDArray[np.int64]]:
    encodings = load_tokenizer().encode_batch(list(sentences))
    return padded(encodings, len(encodings), max(map(len, encodings)))


def embed(session: ep_cuda.InferenceSession, feeds: dict[str, NDArray[np.int64]]) -> NDArray[np.float64]:
    """A unit vector for each sentence, along the mean of its tokens' states, without the padding."""
    (states,) = session.run(["last_hidden_state"], feeds)
    sums = np.einsum("bt,btd->bd", feeds["attention_mask"].astype(states.dtype), states).astype(np.float64)
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def print_similarities(sentences: Sequence[str], vectors: NDArray[np.float64]) -> None:
    print("Cosine similarities:")
    print("   " + "".join(f"{number + 1:7}" for number in range(len(sentences))))
    for number, (sentence, row) in enumerate(zip(sentences, vectors @ vectors.T, strict=True)):
        print(f"{number + 1:3}" + "".join(f"{similarity:7.3f}" for similarity in row), "", sentence)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common.parser_for("embed", "Compare sentences with MiniLM.")
    parser.add_argument("sentences", nargs="*", type=common.valid_text, metavar="SENTENCE")
    options = parser.parse_intermixed_args(arguments)
    sentences = options.sentences or SENTENCES
    try:
        feeds = tokenise(sentences)
        session = common.open_session(download("onnx/model.onnx"), options.provider)
        vectors = embed(session, feeds)
    except (ImportError, ep_cuda.Error) as error:
        return common.report_failure(error)
    print(f"Device: {session.device_name}")
    print_similarities(sentences, vectors)
    return 0


if __name__ == "__main__":
    sys.exit(main())
