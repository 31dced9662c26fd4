"""`opcov gate --base`: the checkout, its backend, and the user's last run."""

import re
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from opcov.backends.registry import BUILT_IN, CONVERTER_PREFIX, DEFAULT_BACKEND, installed
from opcov.cli import flags
from opcov.cli.gate_request import Request
from opcov.errors import OpcovError
from opcov.formats import runfile
from opcov.formats.files import cache_folder, file_stem, short_hash
from opcov.gate.by_diff.change import Change, change_of
from opcov.gate.by_diff.checkout import Repository, imported_module
from opcov.gate.by_diff.run import ByDiff
from opcov.gate.by_diff.session import Session, session
from opcov.gate.by_diff.unblocked_models import LastRun
from opcov.gate.result import GateResult
from opcov.runtime.environments import BackendSpec, find_interpreter, resolve_backend


def default_out() -> Path:
    """In the cache, since the repository is to be left as it was."""
    top = Repository.around(Path.cwd()).top
    return cache_folder() / "gate" / f"{file_stem(ascii(top.name)[1:-1])}-{short_hash(ascii(top))}"


@dataclass(frozen=True)
class Checkout:
    """A backend in a git repository, and the ref that it is compared with."""

    repository: Repository
    ref: str
    # Its package, or its one file.
    module: Path
    spec: BackendSpec
    # The interpreter that has the ref's build, if that is not made from the ref's files.
    against: BackendSpec | None
    is_python: bool

    def change(self) -> Change:
        return change_of(self.repository, self.module, self.ref, self.is_python)

    def session(self, request: Request) -> AbstractContextManager[Session]:
        resources = replace(request.resources, scheduler=None)
        return session(self.spec, self.against, request.scope.settings, resources)


def compare_with_ref(ref: str, request: Request, result: GateResult) -> None:
    checkout = find_checkout(ref, request)
    change = checkout.change()
    last = last_run(request, checkout.spec.name, result) if change else LastRun()
    with checkout.session(request) as started:
        terms = (request.deadline, request.guides, True, request.scope.ops, last)
        ByDiff(started, change, *terms).compare(result)


def find_checkout(ref: str, request: Request) -> Checkout:
    repository = Repository.around(Path.cwd())
    repository.commit(ref)
    modules = _modules(repository)
    spec = _backend(modules, request)
    if spec.name.startswith(CONVERTER_PREFIX):
        raise OpcovError(
            f"--base knows no table of lowerings behind {spec.name}. Gate it on some models, with "
            "--baseline or --against."
        )
    other = resolve_backend(request.against) if request.against else None
    is_python = spec.name not in BUILT_IN or BUILT_IN[spec.name].is_python
    if spec.name not in modules:
        raise OpcovError(
            f"{repository.top} holds no package of {spec.name}. Run --base in the backend's "
            "checkout and name it with --backend, or use --baseline or --against instead."
        )
    module = modules[spec.name][0]
    if is_python:
        module = imported_module(repository, module.stem, spec.python)
    elif other is None:
        raise OpcovError(
            f"{spec.name} cannot be rebuilt from a ref. Add --against {spec.name}@PYTHON, "
            f"with an interpreter that has the build of {ref}."
        )
    return Checkout(repository, ref, module, spec, other, is_python)


def _modules(repository: Repository) -> dict[str, list[Path]]:
    """By backend, its packages in the checkout. A plug-in's is its adapter's, or its namesake."""
    found = {}
    for name, descriptor in installed().items():
        own = [re.split(r"[.:]", descriptor.adapter)[0]] * (name not in BUILT_IN)
        if paths := next(filter(None, map(repository.modules, (*own, descriptor.package))), None):
            found[name] = paths
    return found


def _backend(modules: dict[str, list[Path]], request: Request) -> BackendSpec:
    """Unless one is named, the backend whose package is nearest the top of the checkout."""
    given = request.backends
    if request.baseline and len(given) > 1:
        given = [text for text in given if text.partition("@")[0] in modules] or given[:1]
    if len(given) > 1:
        raise OpcovError("--base compares one backend with its own past. Give one --backend.")
    here = [name for name, own in modules.items() if any(p.parent == Path.cwd() for p in own)]
    nearest = min(here or modules, key=lambda n: len(modules[n][0].parts), default=DEFAULT_BACKEND)
    text = given[0] if given else request.against.partition("@")[0] if request.against else nearest
    # `@PYTHON` names only the interpreter.
    text = nearest * text.startswith("@") + text
    if text in modules and find_interpreter(text) is None:
        # The checkout supplies the backend itself.
        text = f"{text}@{sys.executable}"
    spec = resolve_backend(text)
    return replace(spec, label=spec.name)


def last_run(request: Request, backend: str, result: GateResult) -> LastRun:
    if request.run is None and not (flags.OUT / runfile.NAME).exists():
        return LastRun()
    try:
        return LastRun.of(runfile.read_run(request.run or flags.OUT), backend)
    except OpcovError as error:
        if request.run:
            raise
        result.notes.append(f"The last run was left out: {error}")
        return LastRun()
