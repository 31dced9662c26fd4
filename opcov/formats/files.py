"""Where opcov keeps things, and how it writes them."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import psutil

from opcov.errors import OpcovError


def cache_folder() -> Path:
    return Path(os.environ.get("OPCOV_CACHE_DIR") or platformdirs.user_cache_dir("opcov"))


def prepare_folder(folder: Path, way_out: str = "Choose another with --out.") -> None:
    """Create a folder and prove it writable, before any long work that would be lost."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OpcovError(
            f"Cannot write to the folder {folder}: {error.strerror}. {way_out}"
        ) from None


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        raise OpcovError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def file_stem(model: str) -> str:
    """A file name for a model. Names that lose characters get a hash, to stay distinct."""
    model = model.replace(":", "-").replace("/", "--")
    plain = re.sub(r"[^\w.-]|^[.-]", "_", model)[:60]
    if plain == model:
        return model
    return f"{plain}-{short_hash(model)}"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder in the cache for one run's graphs and logs."""
    parent = cache_folder().absolute() / "scratch"
    prepare_folder(parent, "Set OPCOV_CACHE_DIR to another.")
    # Graphs are large, and a run that was killed cannot have removed its own.
    own = f"{os.uname().nodename}@"
    for folder in parent.iterdir():
        owner = re.fullmatch(re.escape(own) + r"(\d+)@.*", folder.name)
        if owner and not psutil.pid_exists(int(owner[1])):
            shutil.rmtree(folder, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{own}{os.getpid()}@", dir=parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def repro_file(backend: str, op: str, blocker: str, case: str) -> str:
    name = re.sub(r"\W+", "_", f"{backend[:20]}_{op[:60]}", flags=re.ASCII)
    return f"repro/{name}_{short_hash(backend + blocker + case)}.py"


def find_python(text: str, option: str) -> str:
    found = shutil.which(os.path.expanduser(text))
    if found is None:
        raise OpcovError(
            f"{text!r} is not a Python interpreter. Give the path of one after {option}."
        )
    # Resolving the link would leave its virtual environment.
    return os.path.abspath(found)


def refuse_large(path: Path, limit: int, what: str) -> None:
    if path.stat().st_size > limit:
        raise OpcovError(f"{path} is over the limit of {limit >> 20} MiB for a {what}.")
