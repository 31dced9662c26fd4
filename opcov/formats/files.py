"""Where opcov keeps things, and how it writes them."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from opcov.errors import OpcovError

_LOCK = ".lock"
# After this long untouched, a scratch folder that has no lock is taken for abandoned.
_ABANDONED_SECONDS = 7 * 24 * 3600


def cache_folder() -> Path:
    return Path(os.environ.get("OPCOV_CACHE_DIR") or platformdirs.user_cache_dir("opcov"))


def digests_folder() -> str:
    """Where the digests of installed packages are remembered."""
    return str(cache_folder().absolute() / "digests")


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
    # Processes in two containers can have the same id.
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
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
    host, kernel = os.uname().nodename, _kernel()
    # Graphs are large, and a run that was killed cannot have removed its own.
    for other in parent.iterdir():
        # Some network folders show a lock only on the machine that holds it.
        if {host, kernel} & set(other.name.split("@")[:2]) and _is_abandoned(other):
            remove_tree(other)
    folder = Path(tempfile.mkdtemp(prefix=f"{host}@{kernel}@", dir=parent))
    try:
        with (draft := folder / f"{_LOCK}.new").open("wb") as lock:
            # It gets its name once it is held, so that no other run finds it free.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.rename(folder / _LOCK)
            yield folder
    finally:
        remove_tree(folder)


def _kernel() -> str:
    """A name that a machine shares with its containers until it restarts."""
    try:
        return "k" + short_hash(Path("/proc/sys/kernel/random/boot_id").read_text())
    except OSError:
        return "k" + short_hash(os.uname().nodename)


def _is_abandoned(folder: Path) -> bool:
    """A run holds its folder's lock until it ends, however it ends.

    A folder without one is being made, or is an older release's, or lies where locks do not work.
    """
    try:
        if not (folder / _LOCK).exists():
            return time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS
        with (folder / _LOCK).open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def remove_tree(folder: Path) -> None:
    """Remove what can be, including folders that admit no one, as overlayfs leaves them."""
    for parent, children, _ in os.walk(folder):
        for child in (Path(parent, name) for name in children):
            with contextlib.suppress(OSError):
                if not child.is_symlink():
                    child.chmod(0o700)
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
