"""Where a run's files lie in its output folder, and the look-ups that reports share."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from opcov.formats.files import file_stem, repro_file, short_hash
from opcov.records.guidance import Remedy
from opcov.records.run import (
    Blocker,
    CaseRow,
    Explained,
    GuidanceRow,
    Latent,
    ModelRow,
    Ranked,
    RunRecord,
    TraceRow,
)

WORKAROUND = "workaround.py"


@dataclass(frozen=True)
class Defect:
    """One piece of one backend that fails, in all the modes and models that meet it."""

    backend: str
    id: str
    # One for each mode in which it blocks a model, and in which only probes met it.
    ranked: tuple[Ranked, ...]
    latent: tuple[Latent, ...]
    remedy: Remedy
    explanations: tuple[Explained, ...]

    @property
    def rows(self) -> tuple[Ranked | Latent, ...]:
        return *self.ranked, *self.latent

    @property
    def first(self) -> Ranked | Latent:
        return self.rows[0]

    @property
    def models(self) -> tuple[str, ...]:
        """Those that it blocks."""
        return tuple(dict.fromkeys(model for row in self.ranked for model in row.models))

    @property
    def example(self) -> Explained | None:
        """An explanation with the best repro, and if possible one of the fault in the headline."""

        def flaws(each: Explained) -> tuple[object, ...]:
            return not each.repro, each.verdict != self.first.verdict, len(each.fooled_by)

        return min(self.explanations, key=flaws, default=None)

    @property
    def private_repro(self) -> str | None:
        return self.remedy.private_repro if isinstance(self.remedy, GuidanceRow) else None

    @property
    def is_patchable(self) -> bool:
        """Whether the backend has to change, and not the model."""
        return not self.first.advice and self.first.kind != "program"


class Layout:
    def __init__(self, run: RunRecord) -> None:
        self.run = run

    @cached_property
    def guides(self) -> dict[str, str]:
        """Each model's guide. Some file systems ignore case, so names must differ in more."""
        stems = {trace.model: file_stem(trace.model) for trace in self.run.traces}
        counts = Counter(stem.casefold() for stem in stems.values())
        for model, stem in stems.items():
            if counts[stem.casefold()] > 1:
                stems[model] = f"{stem}-{short_hash(model)}"
        return {model: f"guides/{stem}.md" for model, stem in stems.items()}

    @cached_property
    def guidance(self) -> dict[tuple[str, str], GuidanceRow]:
        return {(row.backend, row.id): row for row in self.run.guidance}

    @cached_property
    def defects(self) -> dict[tuple[str, str], Defect]:
        """By backend and id, in the order of the rankings."""
        groups: dict[tuple[str, str], list[Ranked | Latent]] = defaultdict(list)
        faults: tuple[Latent | Ranked, ...] = (*self.run.ranking, *self.run.latent)
        for row in faults:
            groups[row.backend, row.id].append(row)
        return {
            key: Defect(
                *key,
                tuple(row for row in rows if isinstance(row, Ranked)),
                tuple(row for row in rows if isinstance(row, Latent)),
                self.guidance.get(key, Remedy()),
                self.guidance[key].explanations if key in self.guidance else (),
            )
            for key, rows in groups.items()
        }

    @cached_property
    def by_op(self) -> dict[tuple[str, str], Defect]:
        """By backend and op, the first defect that a patch could cure, or else the first."""
        ordered = sorted(self.defects.values(), key=lambda defect: not defect.is_patchable)
        return {(defect.backend, defect.first.op): defect for defect in reversed(ordered)}

    @cached_property
    def traces(self) -> dict[str, TraceRow]:
        return {trace.model: trace for trace in self.run.traces}

    @cached_property
    def models(self) -> dict[str, list[ModelRow]]:
        """Each model's rows, one for each backend and mode."""
        rows: dict[str, list[ModelRow]] = {trace.model: [] for trace in self.run.traces}
        for row in self.run.models:
            rows[row.model].append(row)
        return rows

    def blockers(self, model: str) -> dict[tuple[str, str], dict[str, Blocker]]:
        """A model's blockers in the order in which to fix them, each as its modes meet it."""
        found: dict[tuple[str, str], dict[str, Blocker]] = defaultdict(dict)
        for row in self.models[model]:
            for blocker in sorted(row.blockers, key=lambda b: self.ranks[(*row.view, b.id)].rank):
                found[row.backend, blocker.id][row.mode] = blocker
        return found

    def elsewhere(self, backend: str, cases: Collection[str]) -> dict[str, list[str]]:
        """The verdicts that the run's other backends got for these cases."""
        others = (info.name for info in self.run.backends if info.name != backend)
        rows = {name: [self.verdicts.get((name, case)) for case in cases] for name in others}
        return {
            name: sorted({row.verdict for row in found if row})
            for name, found in rows.items()
            if any(found)
        }

    @cached_property
    def ranks(self) -> dict[tuple[str, str, str], Ranked]:
        return {(row.backend, row.mode, row.id): row for row in self.run.ranking}

    @cached_property
    def verdicts(self) -> dict[tuple[str, str], CaseRow]:
        return {(row.backend, row.case): row for row in self.run.verdicts}

    @cached_property
    def repros(self) -> dict[tuple[str, str, str], str]:
        """The file of each repro, by backend, blocker id and case."""
        return {
            (*key, found.case): repro_file(key[0], defect.first.op, key[1], found.case)
            for key, defect in self.defects.items()
            for found in defect.explanations
            if found.repro
        }

    @cached_property
    def latent(self) -> dict[str, dict[tuple[str, str], list[Latent]]]:
        """By model, the faults that neighbours of its calls meet, each in its modes."""
        found: dict[str, dict[tuple[str, str], list[Latent]]] = defaultdict(dict)
        for row in self.run.latent:
            for model in row.models:
                found[model].setdefault((row.backend, row.id), []).append(row)
        return dict(found)

    def explanation(self, backend: str, fault: Blocker | Latent) -> Explained | None:
        """The explanation nearest to how this model meets the fault, with a repro if any has."""

        def op(case: str) -> str | None:
            return getattr(self.verdicts.get((backend, case)), "op", None)

        def distance(found: Explained) -> tuple[object, ...]:
            nearness = found.case not in own, op(found.case) not in ops
            return not found.repro, found.verdict != fault.verdict, len(found.fooled_by), *nearness

        own, ops = set(fault.cases), set(map(op, fault.cases))
        guidance = self.guidance.get((backend, fault.id))
        return min(guidance.explanations if guidance else (), key=distance, default=None)
