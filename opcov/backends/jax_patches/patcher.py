"""Trying edits to the source in the running backend, without writing a file."""

import ast
import contextlib
import importlib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from opcov.backends import lowering_library
from opcov.backends.base import restoring_members
from opcov.backends.candidate_fixes import edits_for
from opcov.backends.jax_patches.draft import CLASSES, TENSOR, Draft
from opcov.calls import operations
from opcov.calls.aten_names import label
from opcov.records.guidance import Breakage, Candidate, Combined, Edit, Fix, FixTarget, Piece
from opcov.records.verdicts import Lowering

# A fix may need ops that are missing too. This many of those are fixed along with it.
_FURTHER_OPS = 2


class Patcher:
    def __init__(self, adapter: Any) -> None:
        self._env = adapter.env
        self._tensor_class = type(adapter.upload(torch.zeros(1)))
        self._classes = adapter.tensor_classes()
        self._package = adapter.package.__name__
        self._folder = Path(adapter.package.__file__).parent

    def keys_of(self, lowerings: Collection[Lowering], calls: Collection[str]) -> list[Any]:
        """The entries of the backend's table by which these calls reach the blamed code."""
        sources, ops = {each.source for each in lowerings}, {each.op for each in lowerings}
        names = {key: operations.name_of(key) for key in self._env._ops}
        return [
            key
            for key, name in names.items()
            if (label(name) in ops or name in calls) and self._source_of(key) in sources
        ]

    def _source_of(self, key: Any) -> str:
        function = inspect.unwrap(self._env._ops[key].func)
        code = getattr(
            function if inspect.isroutine(function) else function.__call__, "__code__", 0
        )
        if not inspect.iscode(code):
            return ""
        path = code.co_filename.removeprefix(f"{self._folder.parent}/")
        return f"{path}:{code.co_firstlineno}"

    def fix(
        self, breakage: Breakage, obstacle: Callable[[], str | None], refused: Collection[str]
    ) -> Candidate | None:
        """The first edit under which `obstacle` finds none. That names any op that is missing."""
        target = FixTarget(
            breakage.overloads,
            tuple(map(operations.name_of, self.keys_of(breakage.lowerings, breakage.calls))),
            tuple(call for call in breakage.calls if call.startswith("torch.")),
            breakage.host_positions,
            tuple(self._methods(breakage.pieces)),
            breakage.shipped,
        )
        for edits, draft in self._cures(Draft(self._folder), target, obstacle, _FURTHER_OPS):
            summary = "; also ".join(edit.summary for edit in edits)
            if summary not in refused:
                return Candidate(Fix(summary, draft.diff()), edits)
        return None

    def combined(self, edits: Iterable[Edit]) -> Combined:
        """An edit that is no longer proposed has been made needless by those before it."""
        draft = Draft(self._folder)
        for edit in {edit.summary: edit for edit in edits}.values():
            made = (d for s, d in edits_for(draft, edit.target) if s == edit.summary)
            draft = next(made, draft)
        texts = {f"{self._folder.name}/{file}": text for file, text in draft.texts.items()}
        return Combined(draft.diff(), texts)

    def _methods(self, pieces: Collection[Piece]) -> Iterator[str]:
        """The overridden methods that are blamed, or that a blamed decomposition calls."""
        for name, method in vars(self._tensor_class).items():
            if inspect.isfunction(method) and hasattr(torch.Tensor, name) and name[0] != "_":
                for piece in pieces:
                    is_own = piece.source.startswith(f"{self._package}/{TENSOR}:")
                    is_pytorchs = piece.source.startswith("torch/")
                    if (is_own and f"def {name}(" in piece.text) or (
                        is_pytorchs and f".{name}(" in piece.text
                    ):
                        yield name

    def _cures(
        self, base: Draft, target: FixTarget, obstacle: Callable[[], str | None], further: int
    ) -> Iterator[tuple[tuple[Edit, ...], Draft]]:
        for summary, draft in edits_for(base, target):
            edit = Edit(target, summary)
            try:
                with self._applied(draft):
                    missing = obstacle()
                if missing is None:
                    yield (edit,), draft
                    continue
                op: Any = operations.resolve(missing)
                name = str(op if hasattr(op, "overloadpacket") else op.default)
            except Exception:
                # A proposal is a guess, and one that does not even load is no fix.
                continue
            if further and name not in target.overloads:
                other = FixTarget((name,), shipped=tuple(lowering_library.candidates(name, ())))
                for more, both in self._cures(draft, other, obstacle, further - 1):
                    yield (edit, *more), both

    @contextlib.contextmanager
    def _applied(self, draft: Draft) -> Iterator[None]:
        """Runs the statements that the draft changes, in their own modules."""
        registry = importlib.import_module(f"{self._package}.ops.ops_registry")
        modules = {
            file: vars(importlib.import_module(f"{self._package}.{file[:-3].replace('/', '.')}"))
            for file in draft.texts
        }

        def tables() -> list[dict[Any, Any]]:
            # Asked for each time, since a detour puts a copy in place of the environment's table.
            own = (self._env._ops, getattr(self._env, "_decomps", {}))
            return [*own, registry.all_aten_ops, registry.all_torch_functions]

        before = [dict(each) for each in (*tables(), *modules.values())]

        def run(file: str, statements: Iterable[ast.stmt]) -> None:
            module = ast.Module(list(statements), [])
            exec(compile(module, str(self._folder / file), "exec"), modules[file])

        try:
            with restoring_members(self._classes):
                for name in draft.dropped_methods:
                    delattr(self._tensor_class, name)
                for table in tables():
                    for key in draft.dropped:
                        table.pop(key, None)
                for file in modules:
                    # A class keeps its identity, since tensors of it exist.
                    new = draft.new_statements(file)
                    run(file, (each for each in new if not isinstance(each, ast.ClassDef)))
                for owner, name in draft.new_methods:
                    namespace = modules[CLASSES[owner]]
                    run(CLASSES[owner], filter(None, [draft.method(owner, name)]))
                    setattr(namespace[owner], name, namespace.pop(name))
                self._env.load_ops()
                yield
        finally:
            for table, content in zip((*tables(), *modules.values()), before, strict=True):
                table.clear()
                table.update(content)
