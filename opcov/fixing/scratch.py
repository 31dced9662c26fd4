"""A git repository with a copy of the backend, so that the user's own is never touched."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from opcov.errors import OpcovError
from opcov.formats.files import scratch_folder

# No hook, signing key or line-ending rule of the user's applies to the copy.
_PLAIN_GIT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


@dataclass(frozen=True)
class Scratch:
    root: Path

    def git(self, *arguments: str, given: str = "") -> None:
        command = ["git", "-c", "user.name=opcov", "-c", "user.email=", *arguments]
        try:
            done = subprocess.run(command, cwd=self.root, input=given.encode(), capture_output=True)
        except OSError as error:
            raise OpcovError(f"Verifying a patch needs git: {error.strerror}.") from None
        if done.returncode:
            raise OpcovError(f"git {arguments[0]} failed: {os.fsdecode(done.stderr).strip()}")

    @contextlib.contextmanager
    def patched(self, patch: str) -> Iterator[None]:
        self.git("apply", given=patch)
        try:
            yield
        finally:
            self.git("checkout", "--", ".")
            self.git("clean", "-fdq")


@contextlib.contextmanager
def scratch_copy(package: Path) -> Iterator[Scratch]:
    """Until it ends, every process that this one starts imports the copy."""
    with scratch_folder() as folder:
        paths = filter(None, (str(folder), os.environ.get("PYTHONPATH")))
        # In a hook, git's own variables lead to the user's repository.
        variables = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
        with _environment(variables | _PLAIN_GIT | {"PYTHONPATH": os.pathsep.join(paths)}):
            ignored = shutil.ignore_patterns("__pycache__", ".git")
            shutil.copytree(package, folder / package.name, ignore=ignored)
            scratch = Scratch(folder)
            for arguments in (("init",), ("add", "--force", "."), ("commit", "-m", "Copy")):
                scratch.git(*arguments)
            yield scratch


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    try:
        os.environ.clear()
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
