"""A backend's git checkout: its files now, and as they were at a ref. It is only read."""

import os
import re
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from opcov.errors import OpcovError

# Contents by path, from the folder that holds the package.
Tree = Mapping[str, bytes]
# A file's contents before and after.
Versions = tuple[bytes, bytes]
_LINK, _SUBMODULE = b"120000", b"160000"
_LEFT_BY_EDITORS = re.compile(r"(^|/)[.#][^/]*$|(~|\.(sw[a-p]|orig|rej|bak|tmp))$")
_DEEPEN = "Fetch more, as with `git fetch --unshallow origin`, or check out with `fetch-depth: 0`."
_FIND = (
    "import importlib.util, sys; sys.path[:] = filter(None, sys.path); "
    "print(getattr(importlib.util.find_spec(sys.argv[1]), 'origin', None) or '')"
)


@dataclass(frozen=True)
class Repository:
    top: Path

    @classmethod
    def around(cls, folder: Path) -> "Repository":
        done = _git(folder, "rev-parse", "--show-toplevel")
        if done.returncode:
            said = os.fsdecode(done.stderr).strip().partition("\n")[0].removeprefix("fatal: ")
            raise OpcovError(
                f"--base needs a git repository, and git says of {folder}: {said.rstrip('.')}. "
                "Run it in the backend's checkout."
            )
        return cls(Path(os.fsdecode(done.stdout.rstrip(b"\n"))).resolve())

    def commit(self, ref: str) -> str:
        done = _git(self.top, "rev-parse", "--verify", "-q", "--end-of-options", ref + "^{commit}")
        if done.returncode == 0:
            return done.stdout.decode().strip()
        if self._is_shallow():
            raise OpcovError(f"This clone is shallow, and does not have {ref!r}. {_DEEPEN}")
        has_remote = not _git(self.top, "rev-parse", "--verify", "-q", f"origin/{ref}").returncode
        way_out = f"Did you mean 'origin/{ref}'?" if has_remote else "Fetch it, or name another."
        raise OpcovError(f"This repository has no branch, tag or commit {ref!r}. {way_out}")

    def merge_base(self, ref: str) -> str:
        """Where the work tree's history left the ref's."""
        # While a merge waits to be committed, the work tree has both parents' changes.
        merging = not _git(self.top, "rev-parse", "--verify", "-q", "MERGE_HEAD").returncode
        done = _git(self.top, "merge-base", self.commit(ref), "HEAD", *["MERGE_HEAD"] * merging)
        if done.returncode == 0:
            return done.stdout.decode().strip()
        if self._is_shallow():
            raise OpcovError(f"This clone is too shallow to tell where it left {ref!r}. {_DEEPEN}")
        raise OpcovError(
            f"HEAD and {ref!r} have no commit in common. Name a ref that it is based on."
        )

    def modules(self, name: str) -> list[Path]:
        """The packages of that name, or else the single files, outermost first."""
        for pattern in (f"{name}/__init__.py", f"{name}.py"):
            listed = self._listed("-co", "--exclude-standard", "--", f":(glob)**/{pattern}")
            files = (file for each in listed if (file := self.top / each).exists())
            found = [file.parent if file.name == "__init__.py" else file for file in files]
            if found := [each for each in found if not (each.parent / "__init__.py").exists()]:
                return sorted(found, key=lambda path: (len(path.parts), path))
        return []

    def trees(self, root: Path, names: Collection[str], commit: str) -> tuple[Tree, Tree]:
        """Some files and folders of the folder `root`, at the commit and in the work tree."""
        prefix = self.prefix(root)
        paths = [f":(literal){prefix}{name}" for name in names]
        now = read_tree(root, names)
        # What a build generates or an editor leaves is no part of the change.
        loose = self._listed("-oi", "--exclude-standard", "--", *paths)
        loose += filter(
            _LEFT_BY_EDITORS.search, self._listed("-o", "--exclude-standard", "--", *paths)
        )
        before = {name: now[name] for file in loose if (name := file.removeprefix(prefix)) in now}
        stored = self._stored(commit, paths)
        if not stored:
            raise OpcovError(
                f"{prefix}{min(names)} does not exist at {commit[:12]}. Name a later ref."
            )
        differing = self._differing(stored)
        contents = self._contents({file: stored[file][1] for file in differing})
        for file, (mode, _) in stored.items():
            name = file.removeprefix(prefix)
            if file in differing and mode not in (_LINK, _SUBMODULE):
                before[name] = contents[file]
            elif mode in (_LINK, _SUBMODULE):
                # It is taken to lead where it does now.
                before |= {n: c for n, c in now.items() if PurePosixPath(n).is_relative_to(name)}
            else:
                before[name] = now[name]
        return before, now

    def changed_files(self, commit: str, wanted: Callable[[str], bool]) -> dict[str, Versions]:
        """Those of the whole repository that differ. A link or a submodule is its target's id."""
        stored = {file: row for file, row in self._stored(commit, ()).items() if wanted(file)}
        listed = filter(wanted, self._listed("-co", "--exclude-standard"))
        new = [f for f in listed if f not in stored and not _LEFT_BY_EDITORS.search(f)]
        differing = self._differing(stored)
        contents = self._contents({file: stored[file][1] for file in differing})
        found = {
            file: (contents.get(file, b""), path.read_bytes() if path.is_file() else b"")
            for file in sorted((*differing, *new))
            for path in [self.top / file]
        }
        for row in self._ask("ls-files", "-sz").split(b"\0")[:-1]:
            mode, name, _, path = row.split(maxsplit=3)
            old = stored.get(file := os.fsdecode(path), (mode, name))[1]
            found |= {file: (old, name)} if mode in (_LINK, _SUBMODULE) and old != name else {}
        return found

    def prefix(self, folder: Path) -> str:
        return "".join(f"{part}/" for part in folder.relative_to(self.top).parts)

    def _stored(self, commit: str, paths: Sequence[str]) -> dict[str, tuple[bytes, bytes]]:
        """Each file's mode and id."""
        rows = self._ask("ls-tree", "-rz", commit, "--", *paths).split(b"\0")[:-1]
        parts = ((head.split(), path) for row in rows for head, _, path in [row.partition(b"\t")])
        return {os.fsdecode(path): (mode, name) for (mode, _, name), path in parts}

    def _differing(self, stored: Mapping[str, tuple[bytes, bytes]]) -> set[str]:
        """By the ids that git would give them, which are those after `autocrlf` and its like."""
        plain = [file for file, (mode, _) in stored.items() if mode not in (_LINK, _SUBMODULE)]
        present = [file for file in plain if (self.top / file).is_file() and "\n" not in file]
        given = b"".join(os.fsencode(self.top / file) + b"\n" for file in present)
        ids = dict(
            zip(
                present, self._ask("hash-object", "--stdin-paths", given=given).split(), strict=True
            )
        )
        return {file for file in plain if ids.get(file) != stored[file][1]}

    def _contents(self, ids: Mapping[str, bytes]) -> dict[str, bytes]:
        stream = self._ask("cat-file", "--batch", given=b"".join(i + b"\n" for i in ids.values()))
        found, at = {}, 0
        for file in ids:
            start = stream.index(b"\n", at) + 1
            end = start + int(stream[at:start].split()[2])
            found[file], at = stream[start:end], end + 1
        return found

    def _is_shallow(self) -> bool:
        return self._ask("rev-parse", "--is-shallow-repository").strip() == b"true"

    def _listed(self, *arguments: str) -> list[str]:
        return list(map(os.fsdecode, self._ask("ls-files", "-z", *arguments).split(b"\0")[:-1]))

    def _ask(self, *arguments: str, given: bytes = b"") -> bytes:
        done = _git(self.top, *arguments, given=given)
        if done.returncode:
            raise OpcovError(f"git {arguments[0]} failed: {os.fsdecode(done.stderr).strip()}")
        return done.stdout


def imported_module(repository: Repository, name: str, python: str) -> Path:
    """The checkout's package or file, provided that `python` imports that one from here."""
    own = repository.modules(name)
    if not own:
        raise OpcovError(
            f"{repository.top} holds no {name} package. Run --base in the backend's checkout, "
            "or name its backend with --backend."
        )
    asked = subprocess.run([python, "-Bc", _FIND, name], capture_output=True, text=True)
    origin = asked.stdout.strip()
    found = Path(origin.removesuffix("__init__.py")).resolve() if origin else None
    if found in own:
        return found
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    is_chosen = found is not None and found.parent in (Path(p).resolve() for p in paths if p)
    here = [package for package in own if Path.cwd().resolve().is_relative_to(package.parent)]
    if here and not is_chosen:
        return here[-1]
    where = f"is imported from {found}" if found else "cannot be imported"
    raise OpcovError(
        f"{name} {where}, and not from this checkout. Set PYTHONPATH={own[0].parent}, "
        "or install the checkout with `pip install -e`."
    )


def read_tree(root: Path, names: Collection[str]) -> Tree:
    """Some files and folders of the folder `root`."""
    return {
        file.relative_to(root).as_posix(): file.read_bytes()
        for name in names
        for file in sorted((root / name, *(root / name).rglob("*")))
        if file.is_file() and "__pycache__" not in file.parts
    }


def write_tree(tree: Tree, folder: Path) -> None:
    for name, content in tree.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _git(folder: Path, *arguments: str, given: bytes = b"") -> "subprocess.CompletedProcess[bytes]":
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        return subprocess.run(command, input=given, capture_output=True)
    except OSError as error:
        raise OpcovError(f"--base needs git, which does not run: {error.strerror}.") from None
