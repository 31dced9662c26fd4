"""Tracing or running a case on one build, and noting which of its code that took."""

from dataclasses import replace
from pathlib import Path

from opcov.calls.arguments import short_name
from opcov.records.cases import Case
from opcov.records.gate import Examination, ExamineJob, SettingJob
from opcov.records.jobs import Code, Survey
from opcov.records.verdicts import Verdict
from opcov.worker.backend import Backend
from opcov.worker.cache_key import survey
from opcov.worker.gate import pytorch_trap
from opcov.worker.gate.coverage import spans_in, watching
from opcov.worker.gate.cpu_faults import is_unreliable
from opcov.worker.judge.assess import reference_for
from opcov.worker.judge.differentiation import gradient_trial
from opcov.worker.judge.verdicts import check_case, check_without_blame, convert_ahead
from opcov.worker.trial import Trial


def run_setting(backend: Backend, job: SettingJob) -> Survey | None:
    adapter = backend.adapter
    return survey(adapter, Code("", "") if job.has_folder else adapter.code())


def run_examine(backend: Backend, job: ExamineJob) -> Examination:
    adapter, case = backend.adapter, job.case
    adapter.take_lookups()
    if job.watched and backend.converts(case.call):
        # A conversion that was kept would execute nothing.
        adapter.converted_calls.forget()
    convert_ahead(backend, job.ahead)
    adapter.take_scripted()
    # A case that was made to be large is to run at that size.
    full_size = case.probe is not None
    with watching(job.root or root_of(backend), job.watched) as executed:
        if job.how == "trace":
            seen = _traced(backend, case)
        elif job.how == "blame":
            seen = Examination(verdict=check_case(backend, case, full_size=full_size))
        else:
            draws = job.how == "run"
            seen = Examination(verdict=check_without_blame(backend, case, draws, full_size))
    for function in adapter.take_scripted():
        executed |= spans_in(function, job.root or root_of(backend), job.watched)
    is_shown = adapter.shows_lookups and not (job.how == "trace" and backend.converts(case.call))
    asked = adapter.take_lookups() if is_shown else None
    if seen.verdict and seen.verdict.outcome == "wrong":
        seen = replace(seen, cpu_is_unreliable=is_unreliable(case))
    elif seen.verdict and seen.verdict.outcome == "ok" and case.call.autocast and case.probe:
        seen = replace(seen, verdict=_by_autocast_policy(backend, case, seen.verdict))
    elif seen.verdict and seen.verdict.outcome == "ok" and pytorch_trap.asks_pytorch(backend, case):
        seen = replace(seen, host="pytorch")
    return replace(seen, asked=asked, executed=tuple(sorted(executed)))


def root_of(backend: Backend) -> str:
    """The folder that holds an installed backend's package."""
    return str(Path(backend.adapter.package.__file__ or "").parent.parent)


def _traced(backend: Backend, case: Case) -> Examination:
    # What a view shares with its base is no part of a program.
    if case.reader is not None or case.unchecked is not None or backend.converts(case.call):
        return Examination()
    with backend.adapter.observing() as evidence:
        try:
            trial = Trial.of(case)
            program = backend.program(gradient_trial(trial) if trial.call.wrt else trial)
        except Exception as error:
            # It is run instead, which shows any other fault.
            if not backend.adapter.needs_host(error) or pytorch_trap.is_needed(case):
                return Examination()
            return Examination(host="host", host_op=getattr(evidence.raised_in, "op", None))
    return Examination(program, host="host" if program and not program.digest else None)


def _by_autocast_policy(backend: Backend, case: Case, verdict: Verdict) -> Verdict:
    """Any policy is right, but a backend that has followed the CPU's is to go on doing so."""
    reference = reference_for(Trial.of(case))
    result = backend.attempt(reference.trial, reference.label).result
    if result is None or result.float_dtypes == reference.result.float_dtypes:
        return verdict
    found, wanted = (", ".join(map(short_name, r.float_dtypes)) for r in (result, reference.result))
    return Verdict("imprecise", f"under autocast it gives {found}, and the CPU {wanted}")
