"""The kinds of target: how each is named, where it is built, and by what. No torch is imported."""

import fnmatch
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from opcov.errors import OpcovError, suggestion
from opcov.formats.files import find_python
from opcov.formats.tracefile import read_trace
from opcov.records.modes import GENERATE
from opcov.records.options import Scope, Sources
from opcov.records.traces import Trace
from opcov.tracers import bundles
from opcov.tracers.messages import OPINFO_MODULE, Job, Target
from opcov.tracers.obstacles import with_obstacle
from opcov.tracers.torchbench import suite
from opcov.tracers.zoo import suite as zoo

STARTER_FOLDER = Path(__file__).parent / "starter"
Found = Sequence[Target | Trace]


class TargetKind:
    # What stands before the colon in its targets, or the suffix of its files.
    name: str
    # Its line in `opcov models`.
    usage = ""
    # In the tracing process: from a Job to a Model, and from a Job to its recordings.
    loader = ""
    tracer = "opcov.tracers.job:trace_model"
    # Modules that are slow to import, and that several targets can share.
    imports: tuple[str, ...] = ()
    # Whether a refusal to load is the fault of whoever named the target.
    is_named_by_user = True
    # Whether building it runs code that may do anything, and why it cannot run live, if so.
    is_users_code = True
    not_live: str | None = None

    def find(self, text: str, sources: Sources) -> Found:
        """The models behind `KIND:REST`."""
        return [Target(text, self.name, text.partition(":")[2])]

    def job(self, target: Target, scope: Scope, scratch: Path, seconds: float, memory: int) -> Job:
        how = (self.loader, self.tracer, self.is_named_by_user, self.is_private(scope))
        return Job(target, scope, scratch, seconds, *how, memory)

    def is_private(self, scope: Scope) -> bool:
        """Whether its weights or inputs may be the user's, and not made up."""
        return True

    def bundled(self) -> dict[str, Path]:
        return {}

    def preloads(self, target: Target) -> Iterable[str]:
        return self.imports

    def interpreter(self, sources: Sources) -> tuple[str, tuple[tuple[str, str], ...]]:
        """The Python that traces it, and variables to add to the user's own."""
        return sys.executable, ()

    def finished(self, trace: Trace, target: Target) -> Trace:
        return trace


class Library(TargetKind):
    loader = "opcov.tracers.loading.libraries:load_library_model"
    is_users_code = False

    def __init__(self, name: str, usage: str, slow_import: str) -> None:
        self.name, self.usage, self.imports = name, usage, (slow_import,)

    def is_private(self, scope: Scope) -> bool:
        return scope.pretrained


class Transformers(Library):
    def find(self, text: str, sources: Sources) -> Found:
        """The model and, should it turn out to generate, its loop."""
        plain = text.removesuffix(f".{GENERATE}")
        model = Target(plain, self.name, plain.partition(":")[2])
        loop = replace(model, name=f"{plain}.{GENERATE}", function=GENERATE)
        return [model, replace(loop, is_optional=True)] if plain == text else [loop]


_LIBRARIES = (
    Library(
        "torchvision", "torchvision:NAME|that architecture, with random weights", "torchvision"
    ),
    Library("timm", "timm:NAME|the same", "timm"),
    Transformers(
        "hf", "hf:ID|a transformers hub ID, folder or type", "transformers.modeling_utils"
    ),
)
_SLOW_IMPORTS = tuple(module for library in _LIBRARIES for module in library.imports)


class PythonModule(TargetKind):
    name = "module"
    usage = "package.module[:function]|the same, imported by name"
    loader = "opcov.tracers.loading.loaders:load_module"


class PythonFile(TargetKind):
    name = ".py"
    usage = "file.py[:function]|the function (default build) returns (module, args[, kwargs])"
    loader = "opcov.tracers.loading.loaders:load_file"

    def preloads(self, target: Target) -> Iterable[str]:
        path = Path(target.location)
        source = path.read_text(errors="replace")
        # A file that sets up its own path or environment may mean another copy of a library.
        if re.search(r"sys\.path|environ", source):
            return ()
        names = re.findall(r"^(?:from|import) (\w+)", source, re.MULTILINE)
        foreign = {name for name in names if not any(path.parent.glob(f"{name}*"))}
        return [module for module in _SLOW_IMPORTS if module.partition(".")[0] in foreign]


class SavedProgram(TargetKind):
    name = ".pt2"
    usage = "model.pt2|a program saved by torch.export.save"
    loader = "opcov.tracers.loading.loaders:load_program"


class InMemory(TargetKind):
    """A module that was handed to `opcov.check`."""

    name = "in memory"
    loader = "opcov.tracers.loading.pickled_models:load_handed"


class Script(InMemory):
    """A program for `opcov run`. Where it cannot run live itself, its largest module does."""

    name = "whole script"
    tracer = "opcov.tracers.programs.script:trace_script"


class Block(InMemory):
    """What `opcov.record` saw."""

    name = "recorded block"
    tracer = "opcov.tracers.programs.to_recordings:trace_block"


class Unreadable(TargetKind):
    """A trace file that was refused, which must not cost the other targets their check."""

    name = "refused trace"


class Starter(TargetKind):
    name = "starter"

    def is_private(self, scope: Scope) -> bool:
        return False

    def find(self, text: str, sources: Sources) -> Found:
        files = self.bundled()
        return [read_trace(files[name]) for name in matching(text, files, "bundled trace")]

    def bundled(self) -> dict[str, Path]:
        return bundles.files_in(STARTER_FOLDER, self.name)


class TorchBench(Starter):
    name = suite.NAME
    loader = "opcov.tracers.torchbench.loader:load_torchbench_model"
    imports = _SLOW_IMPORTS
    is_named_by_user = False
    not_live = "a TorchBench model builds only in its own interpreter"

    def find(self, text: str, sources: Sources) -> Found:
        if (checkout := suite.find_checkout(sources.torchbench)) is None:
            return super().find(text, sources)
        entries = suite.entries(checkout)
        return [entries[name] for name in matching(text, entries, f"model in {checkout}")]

    def bundled(self) -> dict[str, Path]:
        return suite.bundled_files()

    def interpreter(self, sources: Sources) -> tuple[str, tuple[tuple[str, str], ...]]:
        python = find_python(sources.torchbench_python or sys.executable, "--torchbench-python")
        # Activations are taken off the heap, where autograd's small nodes would pin their holes.
        heap = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=2097152"
        return python, (("HF_HUB_OFFLINE", "1"), ("GLIBC_TUNABLES", heap))

    def finished(self, trace: Trace, target: Target) -> Trace:
        return suite.with_ledger_entry(trace, target)


class Zoo(Starter):
    name = zoo.NAME
    usage = "zoo:LIBRARY.NAME|a bundled model, which runs live if its library is installed"
    loader = "opcov.tracers.zoo.loader:load_zoo_model"
    is_named_by_user = is_users_code = False

    def find(self, text: str, sources: Sources) -> Found:
        """A glob takes the stored calls. One name alone is built anew where its library is."""
        traces = [each for each in super().find(text, sources) if isinstance(each, Trace)]
        for line in zoo.other_versions(traces):
            print(line, file=sys.stderr)
        is_alone = traces[0].model.lower() == text.lower()
        if is_alone and not traces[0].obstacle and zoo.installed_version(zoo.library_of(text)):
            return [zoo.target_of(traces[0].model)]
        return traces

    def bundled(self) -> dict[str, Path]:
        return zoo.bundled_files()

    def preloads(self, target: Target) -> Iterable[str]:
        library = zoo.library_of(target.name)
        return (
            zoo.builder_of(library),
            self.loader.partition(":")[0],
            *zoo.SHARED.get(library, ()),
        )

    def finished(self, trace: Trace, target: Target) -> Trace:
        group = zoo.library_of(target.name) + f" {GENERATE}" * (target.function == GENERATE)
        return with_obstacle(trace, group)


class OpInfo(TargetKind):
    name = "opinfo"
    usage = "opinfo:GLOB|PyTorch's OpInfo samples, each entry as a model"
    tracer = "opcov.tracers.loading.opinfo:trace_entry"
    imports = (OPINFO_MODULE,)

    def is_private(self, scope: Scope) -> bool:
        return False

    def find(self, text: str, sources: Sources) -> Found:
        names = matching(text, self._names, "OpInfo entry")
        return [Target(name, self.name, name.partition(":")[2]) for name in names]

    @cached_property
    def _names(self) -> list[str]:
        command = [sys.executable, "-m", self.tracer.partition(":")[0]]
        with tempfile.TemporaryDirectory() as folder:
            variables = os.environ | {"TMPDIR": folder}
            listing = subprocess.run(command, capture_output=True, text=True, env=variables)
        if listing.returncode:
            raise OpcovError(
                f"PyTorch's OpInfo does not load ({listing.stderr.strip().splitlines()[-1]}). "
                "Run `pip install expecttest setuptools`."
            )
        return [f"{self.name}:{name}" for name in listing.stdout.split()]


# Those that are named as `KIND:REST`.
PREFIXED = {kind.name: kind for kind in (Starter(), TorchBench(), Zoo(), OpInfo(), *_LIBRARIES)}
_OTHERS = (
    PythonFile(),
    PythonModule(),
    SavedProgram(),
    InMemory(),
    Script(),
    Block(),
    Unreadable(),
)
KINDS = {kind.name: kind for kind in _OTHERS} | PREFIXED


@cache
def bundled_files() -> dict[str, Path]:
    return {name: path for kind in KINDS.values() for name, path in kind.bundled().items()}


def unknown_target(text: str) -> str:
    _, colon, rest = text.partition(":")
    spelled = [f"{prefix}:{rest}" for prefix in PREFIXED] if colon else Starter().bundled()
    return f"Unknown target {text!r}.{suggestion(text, spelled)} See `opcov models` for the forms."


def matching(pattern: str, names: Collection[str], what: str) -> list[str]:
    found = fnmatch.filter(names, pattern)
    found = found or [name for name in names if fnmatch.fnmatch(name.lower(), pattern.lower())]
    if not found:
        hint = suggestion(pattern, names)
        raise OpcovError(f"No {what} matches {pattern!r}.{hint} See `opcov models`.")
    return found
