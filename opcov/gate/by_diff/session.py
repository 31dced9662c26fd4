"""The processes and cases that gates on one backend share. They start when first needed."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from opcov.backends import fingerprint
from opcov.cache.store import Store
from opcov.errors import OpcovError
from opcov.formats.files import scratch_folder
from opcov.gate.by_diff import bundled_calls
from opcov.gate.by_diff.builds import Build, start_server
from opcov.gate.by_diff.change import Change
from opcov.gate.by_diff.checkout import Tree, write_tree
from opcov.gate.by_diff.seed_cases import Corpus, Index
from opcov.gate.platforms import require_platform
from opcov.gate.result import Gap, GateResult
from opcov.records.backends import Settings
from opcov.records.gate import IndexJob, SampleJob
from opcov.runtime.environments import BackendSpec
from opcov.runtime.local_workers import trusted
from opcov.runtime.resources import Resources
from opcov.runtime.worker_pool import Server

_INDEX_PARTS = 8


@dataclass
class Session:
    spec: BackendSpec
    # The interpreter that has the base, where that is not to be made from a tree.
    against: BackendSpec | None
    settings: Settings
    resources: Resources
    scratch: Path
    stack: ExitStack
    store: Store = field(default_factory=Store)
    base: Build | None = None

    @cached_property
    def servers(self) -> list[Server]:
        terms = (self.settings, self.scratch, self.resources.cache)
        started = (start_server(spec, *terms) for spec in (self.spec, self.against) if spec)
        return [self.stack.enter_context(closing(server)) for server in started]

    @cached_property
    def plain(self) -> Build:
        return Build("in this interpreter", self.spec, self.servers[0], None, self.resources)

    @cached_property
    def corpus(self) -> Corpus:
        """The models' calls are read while the workers go through OpInfo."""
        with ThreadPoolExecutor(1) as thread:
            calls, entries = thread.submit(bundled_calls.load, self.resources.cache), Index()
            jobs = [IndexJob(part, _INDEX_PARTS) for part in range(_INDEX_PARTS)]
            for part in self.plain.answers(jobs, Index):
                if not isinstance(part, dict):
                    raise OpcovError(f"PyTorch's OpInfo does not load: {part}")
                entries |= part
            return Corpus(calls.result(), entries)

    def builds(self, change: Change) -> tuple[Build, Build]:
        """The base and the head. The next change to the same base finds its workers warm."""
        root = self._root(change.before) if change.is_python and not self.against else ""
        if self.base is None or self.base.root != root:
            if self.base:
                self.base.close()
            spec = self.against or self.spec
            self.base = Build(f"at {change.base}", spec, self.servers[-1], root, self.resources)
            self.stack.callback(self.base.close)
        root = self._root(change.after) if change.is_python else ""
        head = Build("from the work tree", self.spec, self.servers[0], root, self.resources)
        head.is_head = True
        return self.base, head

    def warm_up(self, change: Change) -> None:
        """Do now what the first gate would otherwise wait for."""
        base, _ = self.builds(change)
        self.prepare(base, base, change, GateResult())
        entry = next(iter(self.corpus.entries))
        # A worker that makes cases imports OpInfo first, which takes seconds.
        jobs = (
            [SampleJob(entry, "float32", (), 0, 1)] for _ in range(self.resources.worker_count())
        )
        list(self.plain.run(jobs))

    def prepare(self, base: Build, head: Build, change: Change, result: GateResult) -> None:
        """Make sure that the two can be compared, and give each its cache."""
        info, setting = head.describe(), head.setting()
        if self.against or info.platform != "cpu":
            require_platform(info, base.describe().platform, f"the build {base.title}")
        other = base.setting() if self.against else setting
        if self.against and not head.root:
            if self.against.python == self.spec.python:
                raise OpcovError(
                    f"Both builds are the one in {info.folder}. Give --against an interpreter that "
                    f"has the build of {change.base}, and --backend one that has this change's."
                )
            if setting and other and setting.build == other.build:
                detail = "both interpreters have the same files of it"
                result.gaps.append(Gap("unbuilt", info.name, detail=detail))
        if not (setting := trusted(setting) if self.resources.cache else None):
            return
        other = trusted(other) if self.against else setting
        base.use_cache(self.store, other, _digest(change.before) if base.root else "")
        # Once this change is merged, it is the base of others.
        head.use_cache(self.store, setting, _digest(change.after) if head.root else "")
        result.notes += filter(None, [base.cache.why_empty(f"base {self.spec.name}")])
        # The making of cases rests on these alone.
        parts = {name: setting.parts.get(name, "") for name in ("opcov", "the files of torch")}
        own = replace(setting, key=fingerprint.digest(parts), parts=parts)
        self.plain.use_cache(self.store, own, "")

    def _root(self, tree: Tree) -> str:
        """A copy, so that importing leaves nothing in the checkout and later edits do no harm."""
        folder = self.scratch / _digest(tree)
        if not folder.exists():
            write_tree(tree, folder)
        return str(folder)


@contextmanager
def session(
    spec: BackendSpec, against: BackendSpec | None, settings: Settings, resources: Resources
) -> Iterator[Session]:
    with scratch_folder() as scratch, ExitStack() as stack:
        made = Session(spec, against, settings, resources, scratch, stack)
        stack.callback(made.store.close)
        yield made


def _digest(tree: Tree) -> str:
    return fingerprint.digest(sorted(tree.items()))
