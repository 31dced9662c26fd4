"""Comparing a backend's verdicts on some models with a baseline's, or with another build's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from opcov.errors import OpcovError, some
from opcov.formats.baseline import Baseline
from opcov.gate.by_models.expected import Expectations, paired
from opcov.gate.by_models.models import Models, Side
from opcov.gate.group_findings import conclude
from opcov.gate.policy import RIGHT, Change, Comparison
from opcov.gate.result import Gap, GateResult, Tested
from opcov.records.gate import CpuFaultJob
from opcov.records.traces import Recording
from opcov.records.verdicts import Verdict


@dataclass(frozen=True)
class ByModels:
    models: Models
    modes: tuple[str, ...]
    expected: Baseline | Side
    repros: bool = True
    allow_stale: bool = False

    def compare(self, side: Side, result: GateResult) -> None:
        expected, info = self.expected, side.info
        other = expected if isinstance(expected, Side) else None
        if other and replace(other.info, python="") == replace(info, python=""):
            raise OpcovError(
                f"Both builds are the one in {other.info.folder}. Give --against an interpreter "
                "that has the other, and unset PYTHONPATH if it leads there."
            )
        found = self._confirmed(side, other)
        outdating: list[Change] = [] if other else ["changed"]
        if not (other or self.allow_stale):
            outdating.append("fixed")
        explain = partial(side.checker.guidance, with_remedies=False) if self.repros else None
        conclude(result, info.name, info.python, found, explain, outdating)
        fixed = {user for each in found if each.change == "fixed" for user in each.users}
        result.unblocked += sorted(
            {model for model, mode in fixed if self._runs(side, model, mode)}
        )
        result.gaps += self._gaps(side, other)
        whose = "the other build" if other else "the baseline"
        users = tuple((model, mode) for mode in self.modes for model in self.models.current)
        cases, cached = len(side.verdicts), len(side.checker.cached)
        result.tested.append(Tested(info.name, whose, (), users, cases, cases - cached, cached))
        result.notes += [*self._notes(side, whose), *filter(None, [side.cache_note])]

    def _confirmed(self, side: Side, other: Side | None) -> list[Comparison]:
        """What differs is run again in fresh workers, whose verdicts stand."""
        first = list(self._pairs(side))
        doubted = {e.case.id: e for e in first if e.case and e.change != "same"}
        unlike = side.run_again(list(doubted)) | (other.run_again(list(doubted)) if other else {})
        last = list(self._pairs(side)) if unlike else first
        standing = {each.case.id for each in last if each.case and each.change != "same"}
        last += (
            replace(doubted[case], after=doubted[case].before, flaky=doubted[case].after)
            for case in unlike
            if case not in standing
        )
        wrong = {
            e.case.id: e.case for e in last if e.case and e.is_regression and e.kind == "wrong"
        }
        answers = side.checker.run([CpuFaultJob(case)] for case in wrong.values())
        unreliable = {done.job.case.id for done in answers if done.result is True}
        for each in last:
            each.cpu_is_unreliable = each.case is not None and each.case.id in unreliable
        return last

    def _pairs(self, side: Side) -> Iterator[Comparison]:
        if isinstance(self.expected, Baseline):
            yield from self._with_baseline(side, self.expected)
            return
        for model, trace in self.models.current.items():
            for mode, recording in trace.modes.items():
                for case in side.cases_in(recording):
                    before, after = self.expected.verdicts.get(case.id), side.verdicts.get(case.id)
                    if before and after and before.state != after.state:
                        yield paired(case, before, after, (model, mode))

    def _with_baseline(self, side: Side, baseline: Baseline) -> Iterator[Comparison]:
        models, expectations = self.models, Expectations(baseline)
        for model in dict.fromkeys((*models.current, *baseline.models)):
            trace, old = models.current.get(model), models.pinned.get(model)
            for mode in self.modes:
                now = trace.modes[mode] if trace else Recording(error="it is not among the targets")
                ops = {use.case.call.op for use in now.uses} if models.is_limited else None
                where, users = (side.info.name, mode, model), ((model, mode),)
                pinned = old.modes[mode] if old else None
                expected = expectations.of(where, pinned, model in models.same, ops)
                if now.error:
                    lost = Comparison(model, now.error, None, Verdict("ok"), None, users)
                    yield from [lost] * bool(expected.calls)
                    continue
                yield from expected.pairs(users[0], side.cases_in(now), side.verdicts)
                for gap in now.gaps if expected.gaps is not None else ():
                    if gap not in (expected.gaps or ()):
                        unchecked = Verdict("unchecked", gap)
                        yield Comparison(model, "", None, Verdict("ok"), unchecked, users)

    def _runs(self, side: Side, model: str, mode: str) -> bool:
        """With --op, only some of its calls were run."""
        recording = self.models.current[model].modes[mode]
        found = (side.verdicts.get(use.case.id) for use in recording.uses)
        is_whole = not (self.models.is_limited or recording.gaps)
        return is_whole and all(verdict and verdict.outcome in RIGHT for verdict in found)

    def _gaps(self, side: Side, other: Side | None) -> Iterator[Gap]:
        if left := len(side.cases) - min(len(each.verdicts) for each in (side, other or side)):
            yield Gap("budget", side.info.name, cases=left)
        known = self.expected.models if isinstance(self.expected, Baseline) else {}
        for model, trace in self.models.current.items():
            errors = [recording.error for recording in trace.modes.values()]
            if all(errors) and model not in known:
                yield Gap("unmade", model, detail=errors[0] or "")

    def _notes(self, side: Side, whose: str) -> Iterator[str]:
        info, expected, models = side.info, self.expected, self.models
        commit = f"commit {info.commit}" if info.commit else "no commit"
        yield f"{info.name} {info.version} is in {info.folder} ({commit})."
        before = (
            expected.versions
            if isinstance(expected, Side)
            else expected.backends.get(info.name, {})
        )
        for library, now in side.versions.items():
            if before.get(library, now) != now:
                name = info.name if library == "version" else library
                yield f"{name} is {now} here, and {before[library]} in {whose}."
        if isinstance(expected, Side):
            return
        differing = [m for m in models.current if m in expected.models and m not in models.same]
        if by_op := [model for model in differing if model not in models.pinned]:
            yield f"This opcov ships other traces of {some(by_op)}, so they are compared by op."
        if by_shape := [model for model in differing if model in models.pinned]:
            yield f"The traces of {some(by_shape)} are not the pinned ones, so they go by shape."
