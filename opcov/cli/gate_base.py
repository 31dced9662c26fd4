"""`opcov gate --base`, once its arguments are parsed."""

import sys
from dataclasses import replace
from pathlib import Path

from opcov.backends.descriptors import BUILT_IN, DEFAULT_BACKEND, describe
from opcov.cli import outputs
from opcov.errors import OpcovError
from opcov.formats.files import cache_folder, file_stem, short_hash
from opcov.gating.aimed import Change, Terms, compare, stand
from opcov.gating.checkout import Repository, imported_package
from opcov.records.backends import Settings
from opcov.reports.gate_change import output_of
from opcov.reports.gate_output import Places, deliver
from opcov.runtime.environments import BackendSpec, find_interpreter, resolve_backend
from opcov.runtime.resources import Resources


def default_out() -> Path:
    """In the cache, since the repository is to be left as it was."""
    top = Repository.around(Path.cwd()).top
    return cache_folder() / "gate" / f"{file_stem(ascii(top.name)[1:-1])}-{short_hash(ascii(top))}"


def run_gate_on_change(
    ref: str,
    backends: list[str],
    against: str | None,
    settings: Settings,
    resources: Resources,
    terms: Terms,
    places: Places,
) -> bool:
    """Whether the gate passes."""
    repository = Repository.around(Path.cwd())
    commit = repository.commit(ref)
    spec = _backend(repository, backends, against)
    other = resolve_backend(against) if against else None
    if describe(spec.name).is_python:
        package = imported_package(repository, spec.name, spec.python)
    elif spec.name not in BUILT_IN or not (own := repository.packages(spec.name)):
        raise OpcovError(
            f"--base needs the source of {' or '.join(BUILT_IN)}, and this checkout has none for "
            f"{spec.name}. Use --baseline or --against instead."
        )
    elif other is None:
        raise OpcovError(
            f"{spec.name} cannot be rebuilt from a ref. Add --against {spec.name}@PYTHON, "
            f"with an interpreter that has the build of {ref}."
        )
    else:
        package = own[0]
    inside = package.parent.relative_to(repository.top).parts
    base = commit[:12] if commit.startswith(ref) else f"{ref} ({commit[:12]})"
    change = Change(base, "".join(f"{p}/" for p in inside), *repository.trees(package, commit))
    outputs.prepare_for_gate(places)
    with stand(spec, other, settings, resources) as started:
        found = compare(started, change, terms)
    deliver(output_of(found, places.out), places)
    return not found.failed


def _backend(repository: Repository, given: list[str], against: str | None) -> BackendSpec:
    """Unless one is named, the backend whose package is nearest the top of the checkout."""
    if len(given) > 1:
        raise OpcovError("--base compares one backend with its own past. Give one --backend.")
    depths = {n: len(own[0].parts) for n in BUILT_IN if (own := repository.packages(n))}
    here = [name for name in depths if (Path.cwd() / name / "__init__.py").exists()]
    nearest = min(here or depths, key=depths.__getitem__, default=DEFAULT_BACKEND)
    text = given[0] if given else against.partition("@")[0] if against else nearest
    # `@PYTHON` names only the interpreter.
    text = nearest * text.startswith("@") + text
    if text in depths and find_interpreter(text) is None:
        # The checkout supplies the backend itself.
        text = f"{text}@{sys.executable}"
    spec = resolve_backend(text)
    return replace(spec, label=spec.name)
