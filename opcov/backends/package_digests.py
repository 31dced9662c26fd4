"""Digests of installed packages by their contents, so that any edit shows and a reinstall does not.

Reading a package takes up to a second, so its digest is remembered for as long as every file keeps
its inode, its size and its times. The time of the last change is one that no tool can set back.
"""

import base64
import contextlib
import functools
import hashlib
import importlib.util
import marshal
import os
import re
import site
import struct
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from opcov.backends.fingerprint import digest

STANDARD_LIBRARY = os.path.dirname(os.__file__)
SITE_FOLDERS = ("site-packages", "dist-packages")
# File systems round their times, some to two seconds.
_ROUNDING_NS = 2 * 10**9
# A run on the CPU reads no headers, and calls nothing in gigabytes of accelerators' libraries.
_HEADERS = (".h", ".hpp", ".cuh", ".pyi")
_ACCELERATORS = re.compile(r"^(nvidia|triton)/|(cuda|_hip|rocm|libtpu)[^/]*$")
_SAMPLE_BYTES = 1 << 20


@dataclass(frozen=True)
class Contents:
    digest: str
    # Covers the bytecode that Python would run in place of a source file that now differs.
    stale_bytecode: str
    # The files and folders that this was read from.
    paths: tuple[str, ...]
    changed_ns: int
    # The environment variables that are read by files which are not as they were shipped.
    variables: tuple[str, ...] = ()


def read(
    root: str,
    memory: str | None = None,
    on_cpu: bool = False,
    suffixes: tuple[str, ...] = ("",),
    skipped: tuple[str, ...] = (),
) -> Contents:
    """A package's folder or a single file. `memory` is the folder that remembers digests."""
    now = time.time_ns()
    skipped += ("test", "idlelib", *SITE_FOLDERS) if root == STANDARD_LIBRARY else ()
    folders, files = [], {}
    for path, is_folder in _walk(root, skipped):
        if is_folder:
            folders.append(path)
        elif path.endswith(suffixes) and not (on_cpu and path.endswith(_HEADERS)):
            with contextlib.suppress(OSError):
                files[path] = os.stat(path)
    changed = max(map(changed_ns, files.values()), default=0)
    paths = (root, *folders, *files)
    stamp = digest(
        [(p, s.st_ctime_ns, s.st_mtime_ns, s.st_ino, s.st_size) for p, s in files.items()]
    )
    # A view through overlayfs has other inodes, and so gets a note of its own.
    device = next((stat.st_dev for stat in files.values()), 0)
    name = digest(root, device, on_cpu, suffixes, skipped, sys.implementation.cache_tag)
    note = Path(memory, name) if memory else None
    if note and (known := _recall(note, stamp)):
        return Contents(known[0], "", paths, changed, tuple(known[1:]))
    start = len(os.path.dirname(root)) + 1
    hashes = {p: _hash(p, on_cpu and bool(_ACCELERATORS.search(p[start:]))) for p in files}
    sources = [path for path in files if path.endswith(".py") and root != STANDARD_LIBRARY]
    edited = [p for p in sources if hashes[p] not in _recorded_hashes(os.path.dirname(root))]
    variables = tuple(sorted({name for path in edited for name in _variables_in(path)}))
    older = ((path, each) for path in edited for each in _bytecode_older_than(path, files[path]))
    stale = [bytecode for path, bytecode in older if not _is_compiled_from(bytecode, path)]
    found = digest([(path[start:], each) for path, each in hashes.items()])
    if stale:
        bytecode = digest([_hash(path) for path in stale])
        return Contents(digest(found, bytecode), bytecode, (*paths, *stale), changed, variables)
    if note and changed < now - _ROUNDING_NS:
        _remember(note, " ".join((stamp, found, *variables)))
    return Contents(found, "", paths, changed, variables)


def changed_ns(stat: os.stat_result) -> int:
    """The latest time at which the file may have last changed."""
    return stat.st_ctime_ns + _ROUNDING_NS * (stat.st_ctime_ns % 10**9 == 0)


def started_ns() -> int:
    """In a worker, a time before its server loaded anything. What is newer may not be what runs."""
    return int(os.environ.get("OPCOV_STARTED", sys.maxsize))


def locate(name: str) -> list[str]:
    """The folders or the file of a top-level module, without importing it."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec and spec.submodule_search_locations is not None:
        return [os.path.abspath(folder) for folder in spec.submodule_search_locations]
    return [os.path.abspath(spec.origin)] if spec and spec.origin and spec.has_location else []


def is_standard(path: str) -> bool:
    inside = path.removeprefix(STANDARD_LIBRARY + os.sep)
    return inside != path and inside.partition(os.sep)[0] not in SITE_FOLDERS


def is_installed(root: str) -> bool:
    """Whether a package came from an index, and not from a checkout or a build of the user's."""
    folder, name = os.path.split(root)
    if folder not in (*site.getsitepackages(), site.getusersitepackages()):
        return False
    for note in Path(folder).glob("*.dist-info/direct_url.json"):
        with contextlib.suppress(OSError):
            listed = "\n" + note.with_name("RECORD").read_text(errors="replace")
            if re.search(rf"\n{re.escape(name)}[/,]", listed) and '"file:' in note.read_text(
                errors="replace"
            ):
                return False
    return True


def is_as_shipped(package: ModuleType) -> bool:
    """Whether it came from an index, and none of its source files has been edited since."""
    root = os.path.dirname(package.__file__ or "")
    sources = (path for path, _ in _walk(root, ()) if path.endswith(".py"))
    return is_installed(root) and set(map(_hash, sources)) <= _recorded_hashes(
        os.path.dirname(root)
    )


def _walk(path: str, skipped: tuple[str, ...]) -> Iterator[tuple[str, bool]]:
    try:
        entries = sorted(os.scandir(path), key=lambda entry: entry.name)
    except OSError:
        yield path, False
        return
    yield path, True
    for entry in entries:
        if entry.name in ("__pycache__", *skipped):
            continue
        if entry.is_file():
            # Editors keep their swap files under such names.
            yield from [(entry.path, False)] * (not entry.name.startswith("."))
        elif entry.is_dir() and not _leads_back(entry):
            yield from _walk(entry.path, (".git",))


def _leads_back(entry: os.DirEntry[str]) -> bool:
    if not entry.is_symlink():
        return False
    return Path(entry.path).parent.resolve().is_relative_to(os.path.realpath(entry))


def _hash(path: str, ends_only: bool = False) -> str:
    """In the form that a wheel's RECORD has."""
    total = hashlib.sha256()
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        if ends_only and (size := os.path.getsize(path)) > 4 * _SAMPLE_BYTES:
            total.update(b"%d %s" % (size, file.read(_SAMPLE_BYTES)))
            file.seek(size - _SAMPLE_BYTES)
        while block := file.read(1 << 18):
            total.update(block)
    return base64.urlsafe_b64encode(total.digest()).decode().rstrip("=")


def _bytecode_older_than(source: str, stat: os.stat_result) -> Iterator[str]:
    """Python trusts bytecode that names its source's size and second, even after an edit."""
    folder, name = os.path.split(source)
    path = os.path.join(folder, "__pycache__", f"{name[:-3]}.{sys.implementation.cache_tag}.pyc")
    named = struct.pack("<II", int(stat.st_mtime) & 0xFFFFFFFF, stat.st_size & 0xFFFFFFFF)
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        if file.read(16)[8:] == named and os.stat(path).st_mtime_ns <= changed_ns(stat):
            yield path


def _variables_in(source: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for line in Path(source).read_text(errors="replace").splitlines():
            if "environ" in line or "getenv" in line:
                yield from re.findall(r"""["'](\w+)["']""", line, re.ASCII)


def _is_compiled_from(bytecode: str, source: str) -> bool:
    try:
        code = compile(Path(source).read_bytes(), source, "exec", dont_inherit=True)
        return bool(marshal.loads(Path(bytecode).read_bytes()[16:]) == code)
    except (OSError, SyntaxError, ValueError, EOFError, TypeError):
        return False


@functools.cache
def _recorded_hashes(folder: str) -> set[str]:
    """Those of the files that were installed in a folder, as they were shipped."""
    return set(re.findall(r",sha256=([^,]+),", records(folder)))


def records(folder: str) -> str:
    """The lines of every RECORD in a folder: one for each file that was installed there."""
    found = []
    for record in Path(folder).glob("*.dist-info/RECORD"):
        with contextlib.suppress(OSError):
            found.append(record.read_text(errors="replace"))
    return "\n".join(("", *found))


def _recall(note: Path, stamp: str) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        noted, *found = note.read_text().split()
        if noted == stamp:
            return found
    return []


def _remember(note: Path, text: str) -> None:
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        (draft := note.with_name(uuid.uuid4().hex)).write_text(text)
        draft.replace(note)
