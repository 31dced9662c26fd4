"""Checking traced models on one backend: every distinct case, then each whole model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from opcov.environments import RECIPES, BackendSpec
from opcov.errors import OpcovError
from opcov.explaining import Guidance, gather
from opcov.messages import CaseJob, GraphJob, Stage
from opcov.options import Options
from opcov.pool import Done, Limits, Lost, Pool, Server, StartError
from opcov.records import FAILURES, BackendInfo, Case, Cause, Finding, Outcome, Verdict, WholeModel
from opcov.reports.progress import progress
from opcov.tracing import Traced

# How often a whole-model check starts again, each time with one more fatal call on the CPU.
_RESTARTS = 3


@dataclass(frozen=True)
class Checked:
    info: BackendInfo
    verdicts: dict[str, Verdict]
    # By model and mode.
    whole_models: dict[tuple[str, str], WholeModel]
    guidance: Guidance


class BackendChecker:
    """Starts importing the backend at once, so that this overlaps with tracing."""

    def __init__(self, spec: BackendSpec, options: Options, scratch: Path) -> None:
        self._spec = spec
        self._options = options
        self._order_matters = False
        self._server = Server(scratch)
        workers = options.worker_count()
        self._pool = Pool(
            self._server, Limits(workers, options.timeout, options.memory_bytes(workers))
        )
        handler = ("opcov.worker.jobs:Checker", spec.adapter, spec.name, options.settings)
        try:
            self._server.execute(spec.python, spec.environment(), *handler)
        except OSError as error:
            self.close()
            raise OpcovError(f"Cannot run {spec.python}: {error.strerror}.") from None

    def close(self) -> None:
        self._server.close()

    def describe(self) -> BackendInfo:
        """Wait until the backend has started."""
        try:
            info: BackendInfo = self._pool.greeting()
        except StartError as error:
            raise self._not_started(error) from None
        if info.platform != "cpu" and self._options.workers is None:
            # An accelerator may admit only one process.
            self._pool.limits = replace(self._pool.limits, workers=1)
        self._order_matters = info.order_matters
        return replace(info, name=self._spec.label)

    def check(self, models: Sequence[Traced]) -> Checked:
        info = self.describe()
        recordings = (t.trace.modes.get(mode) for t in models for mode in self._options.modes)
        cases = {use.case.id: use.case for found in recordings if found for use in found.uses}
        try:
            verdicts = self._check_cases(cases.values())
            whole_models = self._check_whole_models(models, verdicts)
            guidance = Guidance()
            if self._options.guides:
                guidance = gather(self._pool, f"{self._spec.label} guides", cases, verdicts)
            self._pool.retire_idle()
        except StartError as error:
            raise self._not_started(error) from None
        return Checked(info, {case: verdicts[case] for case in cases}, whole_models, guidance)

    def _not_started(self, error: StartError) -> OpcovError:
        name, python = self._spec.name, self._spec.python
        way_out = (
            f" `opcov env create {name}` builds an interpreter that works."
            if name in RECIPES
            else ""
        )
        return OpcovError(
            f"{name} does not start under {python}: {str(error).rstrip('.')}.{way_out}"
        )

    def _check_cases(self, cases: Iterable[Case]) -> dict[str, Verdict]:
        batches = _batches(cases)
        verdicts, doubted = {}, []
        with progress(f"{self._spec.label} cases", sum(map(len, batches))) as advance:
            for done in self._pool.run(batches):
                verdicts[done.job.case.id] = _verdict(done)
                if isinstance(done.result, Lost) and done.result.how != "timeout":
                    doubted.append(replace(done.job, after_crash=True))
                elif self._order_matters and verdicts[done.job.case.id].outcome in (
                    "wrong",
                    "error",
                ):
                    doubted.append(done.job)
                advance()
            # An earlier case may have damaged or filled the worker, so ask a fresh one.
            for done in self._pool.run([[job] for job in doubted], single_use=True):
                verdict = _verdict(done)
                if verdict.outcome != verdicts[done.job.case.id].outcome:
                    verdict = replace(
                        verdict, notes=(*verdict.notes, "it failed after other cases")
                    )
                verdicts[done.job.case.id] = verdict
        return verdicts

    def _check_whole_models(
        self, models: Sequence[Traced], verdicts: dict[str, Verdict]
    ) -> dict[tuple[str, str], WholeModel]:
        results, owners, jobs = {}, {}, []
        for traced in models:
            for mode in self._options.modes:
                graph = traced.graph(mode)
                if isinstance(graph, str):
                    results[traced.trace.model, mode] = WholeModel("not_run", graph)
                    continue
                cases = (use.case.id for use in traced.trace.modes[mode].uses)
                bad = (c for c in cases if verdicts[c].outcome in (*FAILURES, "unchecked"))
                owners[graph] = (traced.trace.model, mode)
                jobs.append(GraphJob(graph, frozenset(bad)))

        again = []
        with progress(f"{self._spec.label} whole models", len(jobs)) as advance:
            for done in self._pool.run([job] for job in jobs):
                if isinstance(done.result, Lost) or (self._order_matters and done.result.findings):
                    again.append(done.job)
                else:
                    results[owners[done.job.path]] = done.result
                    advance()
            for job in again:
                results[owners[job.path]] = self._check_afresh(job)
                advance()
        return results

    def _check_afresh(self, job: GraphJob) -> WholeModel:
        """Start again in a fresh worker, each time with one more fatal call on the CPU."""
        findings: list[Finding] = []
        while True:
            (done,) = self._pool.run([[job]], single_use=True)
            result = done.result
            if not isinstance(result, Lost):
                break
            stage = _last_stage(done)
            # The free run compiles far more than one call, and memory holds opcov's copies too.
            hung = result.how == "timeout" and stage.step is not None
            if stage.lowering and (hung or result.how == "crash"):
                cause = Cause(stage.lowering, _outcome(result), _detail(result))
                findings.append(Finding(cause, stage.op, stage.site))
                if stage.step is not None and len(job.bad_steps) < _RESTARTS:
                    job = replace(job, bad_steps=job.bad_steps | {stage.step})
                    continue
            result = WholeModel("not_run", _detail(result), _findings_so_far(done))
            break
        findings += result.findings
        return WholeModel("failed", result.reason, tuple(findings)) if findings else result


def _findings_so_far(done: Done) -> tuple[Finding, ...]:
    latest = {note.step: note for note in done.notes if note.verdict}
    return tuple(
        Finding(cause, note.op, note.site)
        for note in latest.values()
        for cause in note.verdict.causes
    )


def _batches(cases: Iterable[Case]) -> list[list[CaseJob]]:
    """Cases on equal tensors tend to compile the same program, so one worker gets them all."""
    groups: dict[tuple[tuple[int, ...], ...], list[CaseJob]] = defaultdict(list)
    for case in cases:
        groups[tuple(sorted(spec.shape for spec in case.tensors))].append(CaseJob(case))
    # The largest go first, so that no worker is left alone with one at the end.
    order = sorted(groups, key=lambda shapes: -sum(map(math.prod, shapes)))
    return [groups[shapes] for shapes in order]


def _verdict(done: Done) -> Verdict:
    if not isinstance(done.result, Lost):
        return replace(done.result, seconds=done.seconds)
    if provisional := next((note.verdict for note in done.notes if note.verdict), None):
        return replace(provisional, seconds=done.seconds)
    outcome, detail, stage = _outcome(done.result), _detail(done.result), _last_stage(done)
    if stage.lowering is None:
        return Verdict("unchecked", f"outside the backend, {detail}", seconds=done.seconds)
    return Verdict(outcome, detail, (Cause(stage.lowering, outcome, detail),), seconds=done.seconds)


def _last_stage(done: Done) -> Stage:
    return done.notes[-1] if done.notes else Stage()


def _outcome(lost: Lost) -> Outcome:
    return "timeout" if lost.how == "timeout" else "crash"


def _detail(lost: Lost) -> str:
    return f"the worker {lost.detail}"
