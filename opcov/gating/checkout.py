"""A backend's git checkout: its package as it is now, and as it was at a ref. It is only read."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from opcov.errors import OpcovError

# Contents by path, from the folder that holds the package.
Tree = Mapping[str, bytes]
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
        if self._ask("rev-parse", "--is-shallow-repository").strip() == b"true":
            raise OpcovError(
                f"This clone is shallow, and does not have {ref!r}. Fetch it, as with "
                "`git fetch --unshallow origin`, or check out with `fetch-depth: 0`."
            )
        has_remote = not _git(self.top, "rev-parse", "--verify", "-q", f"origin/{ref}").returncode
        way_out = f"Did you mean 'origin/{ref}'?" if has_remote else "Fetch it, or name another."
        raise OpcovError(f"This repository has no branch, tag or commit {ref!r}. {way_out}")

    def packages(self, name: str) -> list[Path]:
        """The folders of that name that are Python packages, outermost first."""
        listed = self._listed("-co", "--exclude-standard", "--", f":(glob)**/{name}/__init__.py")
        found = (self.top / file for file in listed)
        return sorted((f.parent for f in found if f.exists()), key=lambda p: (len(p.parts), p))

    def trees(self, package: Path, commit: str) -> tuple[Tree, Tree]:
        """The package at the commit, and in the work tree."""
        inside = package.relative_to(self.top).as_posix()
        now = {
            file.relative_to(package.parent).as_posix(): file.read_bytes()
            for file in sorted(package.rglob("*"))
            if file.is_file() and "__pycache__" not in file.parts
        }
        # Files that a build generates are at neither commit, and both builds need them.
        ignored = self._listed("-oi", "--exclude-standard", "--", f":(literal){inside}")
        names = (_from(package.name, inside, file) for file in ignored)
        before = {name: now[name] for name in names if name in now}
        rows = self._ask("ls-tree", "-rz", commit, "--", f":(literal){inside}").split(b"\0")[:-1]
        blobs = [row.split(maxsplit=3) for row in rows if row.split()[1] == b"blob"]
        if not blobs:
            raise OpcovError(f"{inside} does not exist at {commit[:12]}. Name a later ref.")
        stream, at = self._ask("cat-file", "--batch", given=b"\n".join(b[2] for b in blobs)), 0
        for mode, _, _, path in blobs:
            start = stream.index(b"\n", at) + 1
            end = start + int(stream[at:start].split()[2])
            name, at = _from(package.name, inside, os.fsdecode(path)), end + 1
            if mode != b"120000":
                before[name] = stream[start:end]
            else:
                # A link is taken to lead where it does now.
                before |= {n: c for n, c in now.items() if PurePosixPath(n).is_relative_to(name)}
        return before, now

    def _listed(self, *arguments: str) -> list[str]:
        return list(map(os.fsdecode, self._ask("ls-files", "-z", *arguments).split(b"\0")[:-1]))

    def _ask(self, *arguments: str, given: bytes = b"") -> bytes:
        done = _git(self.top, *arguments, given=given)
        if done.returncode:
            raise OpcovError(f"git {arguments[0]} failed: {os.fsdecode(done.stderr).strip()}")
        return done.stdout


def imported_package(repository: Repository, name: str, python: str) -> Path:
    """The checkout's package, provided that it is the one which `python` imports from here."""
    own = repository.packages(name)
    if not own:
        raise OpcovError(
            f"{repository.top} holds no {name} package. Run --base in the backend's checkout, "
            "or name its backend with --backend."
        )
    asked = subprocess.run([python, "-Bc", _FIND, name], capture_output=True, text=True)
    origin = asked.stdout.strip()
    found = Path(origin).parent.resolve() if origin else None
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


def write_tree(tree: Tree, folder: Path) -> None:
    for name, content in tree.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _from(package: str, inside: str, path: str) -> str:
    return package + path.removeprefix(inside)


def _git(folder: Path, *arguments: str, given: bytes = b"") -> "subprocess.CompletedProcess[bytes]":
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        return subprocess.run(command, input=given, capture_output=True)
    except OSError as error:
        raise OpcovError(f"--base needs git, which does not run: {error.strerror}.") from None
