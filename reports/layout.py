"""Where a run's files lie in its output folder, and the look-ups that reports share."""

from collections import Counter, defaultdict
from functools import cached_property

from opcov.formats.files import file_stem, repro_file, short_hash
from opcov.records.run import (
    Blocker,
    CaseRow,
    Explained,
    GuidanceRow,
    Latent,
    Ranked,
    RunRecord,
)

WORKAROUND = "workaround.py"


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
    def ranks(self) -> dict[tuple[str, str, str], Ranked]:
        return {(row.backend, row.mode, row.id): row for row in self.run.ranking}

    @cached_property
    def verdicts(self) -> dict[tuple[str, str], CaseRow]:
        return {(row.backend, row.case): row for row in self.run.verdicts}

    @cached_property
    def repros(self) -> dict[tuple[str, str, str], str]:
        """The file of each repro, by backend, blocker id and case."""
        faults: tuple[Latent | Ranked, ...] = (*self.run.latent, *self.run.ranking)
        ops = {(row.backend, row.id): row.op for row in faults}
        files = {}
        for (backend, blocker), row in self.guidance.items():
            for case in (found.case for found in row.explanations if found.repro):
                files[backend, blocker, case] = repro_file(
                    backend, ops.get((backend, blocker), ""), blocker, case
                )
        return files

    @cached_property
    def latent(self) -> dict[str, list[Latent]]:
        """By model, the faults that neighbours of its calls meet."""
        found = defaultdict(list)
        for row in self.run.latent:
            for model in row.models:
                found[model].append(row)
        return found

    def explanation(self, backend: str, fault: Blocker | Latent) -> Explained | None:
        """The explanation nearest to how this model meets the fault, with a repro if any has."""

        def op(case: str) -> str | None:
            return getattr(self.verdicts.get((backend, case)), "op", None)

        def distance(found: Explained) -> tuple[bool, bool, bool]:
            return not found.repro, found.case not in own, op(found.case) not in ops

        own, ops = set(fault.cases), set(map(op, fault.cases))
        guidance = self.guidance.get((backend, fault.id))
        return min(guidance.explanations if guidance else (), key=distance, default=None)
