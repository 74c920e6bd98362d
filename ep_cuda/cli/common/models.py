"""From the argument MODEL to a file on this machine."""

import contextlib
import difflib
import inspect
import posixpath
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import onnx

from ep_cuda.core.errors import Error, ModelError, printable

_HUB_NAME = re.compile(
    r"hf://(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<file>.*))?",
)
_HUB_PAGE = re.compile(
    r"https://(?:huggingface|hf)\.co/(?P<repository>[^/?]+/[^/?]+)"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/?]+)(?:/(?P<file>[^?]*))?)?/?(?:\?.*)?"
)
_MOST_FILES_NAMED = 12


def find_model(model: str, side_files: Sequence[str] = ()) -> Path:
    """Only a name that says so goes to the hub, so a mistyped path is never sent anywhere.

    A download brings those `side_files` along that lie beside the model, or else in the folder above.
    """
    if match := _HUB_NAME.fullmatch(model) or _HUB_PAGE.fullmatch(model):
        file, revision = unquote(match["file"] or ""), unquote(match["revision"] or "")
        return _download(match["repository"], file, revision, side_files)
    if re.match(r"\w+://", model):
        raise ModelError(
            f"Cannot fetch {model!r}. Name a file on Hugging Face as hf://OWNER/REPOSITORY/FILE."
        )
    path = Path(model).expanduser()
    if path.is_dir():
        return path / _only_model([str(file.name) for file in path.glob("*.onnx")], f"The folder {model!r}")
    if not path.exists():
        raise ModelError(f"There is no file {model!r}.{similar_file(path) or _hub_advice(model)}")
    return path


def files_of(model: Path) -> list[Path]:
    """The model and its external data. A pipe cannot be read again."""
    return [model, *(model.parent / name for name in _external_files(model))] if model.is_file() else []


def similar_file(path: Path) -> str:
    """A sentence to append, or nothing."""
    with contextlib.suppress(OSError):
        for name in difflib.get_close_matches(path.name, [file.name for file in path.parent.iterdir()], 1):
            return f" Did you mean {str(path.with_name(name))!r}?"
    return ""


def _hub_advice(model: str) -> str:
    if re.fullmatch(r"\w[\w.-]*/\w.*", model) and not Path(model.partition("/")[0]).exists():
        return f" If it is on Hugging Face, write hf://{model}"
    return ""


def _only_model(files: list[str], place: str) -> str:
    models = sorted(file for file in files if file.endswith(".onnx"))
    if not models:
        raise ModelError(f"{place} holds no .onnx file.")
    if len(models) > 1:
        more = ", ..." if models[_MOST_FILES_NAMED:] else ""
        raise ModelError(
            f"{place} holds {len(models)} models. Name one: {', '.join(models[:_MOST_FILES_NAMED])}{more}"
        )
    return models[0]


def _download(repository: str, file: str, revision: str, side_files: Sequence[str]) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    if not sys.stderr.isatty():
        disable_progress_bars()

    def fetch(name: str) -> Path:
        with _reaching(f"{name!r} of {repository}"):
            return Path(hub.hf_hub_download(repository, name, revision=revision or None, **_own_bar(name)))

    if not posixpath.splitext(file)[1]:
        with _reaching(f"the list of files of {repository}"):
            files = hub.list_repo_files(repository, revision=revision or None)
        within = posixpath.join(file, "")
        file = _only_model(
            [name for name in files if name.startswith(within)], f"hf://{repository}/{file}".rstrip("/")
        )
    path, folder = fetch(file), posixpath.dirname(file)
    for location in _external_files(path):
        # Loading refuses data from outside the model's folder, and says so.
        if not posixpath.normpath(location).startswith(("/", "../")):
            fetch(posixpath.normpath(posixpath.join(folder, location)))
    for name in side_files:
        for place in dict.fromkeys([folder, posixpath.dirname(folder)]):
            try:
                fetch(posixpath.join(place, name))
                break
            except Error as error:
                if not isinstance(error.__cause__, EntryNotFoundError):
                    raise
    return path


def _own_bar(name: str) -> dict[str, Any]:
    """The hub's bar stays on the screen, and its label fills half a line. Older versions allow no other."""
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            label = printable(posixpath.basename(name))
            super().__init__(*arguments, **options | {"desc": label, "leave": False})  # type: ignore[no-untyped-call]

    return {"tqdm_class": Bar} if "tqdm_class" in inspect.signature(hub.hf_hub_download).parameters else {}


@contextlib.contextmanager
def _reaching(subject: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # the hub's errors, its HTTP client's and the disk's have no common base
        reasons = {
            errors.GatedRepoError: "the repository is gated. Accept its terms, and run `hf auth login`.",
            errors.RepositoryNotFoundError: "there is no such repository, or it needs `hf auth login`.",
            errors.RevisionNotFoundError: "there is no such revision.",
            errors.LocalEntryNotFoundError: (
                "it is not in the cache, and the hub did not serve it. Check its name and the connection.\n"
                f"{error.__cause__ or error}"
            ),
            errors.EntryNotFoundError: "there is no such file. Leave the file out to list the models.",
        }
        reason = next((why for kind, why in reasons.items() if isinstance(error, kind)), str(error))
        raise Error(f"Cannot download {subject} from Hugging Face: {reason}") from error


def _external_files(path: Path) -> list[str]:
    from google.protobuf.message import DecodeError

    try:
        return sorted(set(_locations(onnx.load(path, "protobuf", load_external_data=False))))
    except DecodeError:
        return []  # loading says what is wrong with it


def _locations(message: Any) -> Iterator[str]:
    if isinstance(message, onnx.TensorProto):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, content in message.ListFields():
        if field.message_type:
            for part in [content] if hasattr(content, "ListFields") else content:
                yield from _locations(part)
