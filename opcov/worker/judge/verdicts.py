"""One case in, one verdict out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import get_args

from opcov.backends.converted_calls import Snippet
from opcov.calls.arguments import Unsupported
from opcov.calls.private_values import PrivateIntegers
from opcov.errors import one_line
from opcov.records.cases import Case
from opcov.records.jobs import BUDGET, CaseJob, Stage
from opcov.records.redaction import redacted
from opcov.records.verdicts import FAILURES, OTHER_WIDTH, Cause, Outcome, State, Verdict
from opcov.worker.backend import Backend
from opcov.worker.judge import size_reduction
from opcov.worker.judge.aliasing import check_aliasing
from opcov.worker.judge.assess import Assessment, Uncheckable, assess, reference_for
from opcov.worker.judge.blame import (
    causes_of,
    inner_calls,
    own_cause,
    own_lowering,
    piece_behind_view,
)
from opcov.worker.judge.differentiation import gradient_trial
from opcov.worker.judge.slowness import slowness_of
from opcov.worker.judge.structure import differs_only_in_dtype
from opcov.worker.trial import Trial

# A failure at a reduced size is confirmed at full size, up to this many elements.
_CONFIRMED_UP_TO = 1 << 25


def run_case(backend: Backend, job: CaseJob) -> Verdict:
    backend.adapter.take_lookups()
    convert_ahead(backend, job.ahead, job.full_size)

    def check(case: Case, on: Backend = backend) -> Verdict:
        verdict = check_case(on, case, job.after_crash, job.full_size, job.budget, job.before)
        try:
            return replace(verdict, slow=slowness_of(on, case, verdict))
        except Exception as error:
            note = f"opcov could not tell whether it is slow: {one_line(error, 120)}"
            return replace(verdict, notes=(*verdict.notes, note))

    verdict = _on_originals(backend, job, check) if job.originals else check(job.case)
    return replace(verdict, asked=backend.adapter.take_lookups())


def convert_ahead(backend: Backend, cases: Sequence[Case], full_size: bool = False) -> None:
    """For a backend that has a converter, convert as one program what is about to be checked."""
    if cases and backend.converts(cases[0].call):
        calls = backend.adapter.converted_calls
        calls.forget()
        snippets = list(filter(None, (_snippet(case, full_size) for case in cases)))
        calls.convert_ahead(snippets, lambda: backend.announce(None))
        # Each case notes its own.
        backend.adapter.take_lookups()


def _snippet(case: Case, full_size: bool) -> Snippet | None:
    """What checking the case will try first. None leaves it, and any error, to that check."""
    try:
        is_large = case.unchecked is None and size_reduction.size_of(case) > BUDGET
        if case.unchecked or (is_large and full_size):
            return None
        trial = Trial.of(case := (is_large and size_reduction.reduced(case)) or case)
        return Snippet(trial.tensors, trial.views, trial.call, case.later_views)
    except Exception:
        return None


def _on_originals(backend: Backend, job: CaseJob, check: Callable[..., Verdict]) -> Verdict:
    """The user's own values decide. A failure is told with the stand-ins, if they show it too."""
    integers = PrivateIntegers.of_cases(job.originals)
    discreet = Backend(backend.adapter, lambda note: backend.notify(redacted(note, integers)))
    found = [(check(case, discreet), case) for case in job.originals]
    verdict, case = max(found, key=lambda pair: get_args(Outcome).index(pair[0].outcome))
    verdict = redacted(verdict, integers)
    if verdict.outcome not in FAILURES:
        return verdict
    verdict = replace(verdict, shown_by=case.id)
    backend.notify(Stage(verdict=verdict))
    shared = check(job.case)
    return shared if shared.state == verdict.state else verdict


def check_case(
    backend: Backend,
    case: Case,
    after_crash: bool = False,
    full_size: bool = False,
    budget: int = BUDGET,
    before: State | None = None,
) -> Verdict:
    """`after_crash` first steps through the inner calls, so that another crash names the one."""
    if case.unchecked is not None:
        return Verdict("unchecked", case.unchecked)
    try:
        size = 0 if full_size else size_reduction.size_of(case)
        if size > budget and (smaller := size_reduction.reduced(case)):
            verdict = _check(backend, smaller, after_crash)
            is_settled = verdict.outcome in ("ok", "fallback", "missing") or verdict.state == before
            if is_settled or size > _CONFIRMED_UP_TO:
                return replace(verdict, size=size, reduced=smaller.summary)
        return replace(_check(backend, case, after_crash), size=size)
    except Exception as error:
        detail = f"opcov could not check this case: {one_line(error)}"
        return Verdict("unchecked", detail, repeatable=False)


def check_without_blame(backend: Backend, case: Case, draws: bool, full_size: bool) -> Verdict:
    """The outcome alone. Finding the cause of a failure costs many times as much."""
    if case.unchecked is not None or case.reader is not None:
        return check_case(backend, case, full_size=full_size)
    try:
        is_large = not full_size and sum(math.prod(spec.shape) for spec in case.tensors) > BUDGET
        trial = Trial.of((is_large and size_reduction.reduced(case)) or case)
        found = assess(backend, trial, draws)
        if trial.call.wrt and found.outcome not in (*FAILURES, "unchecked"):
            backward = assess(backend, gradient_trial(trial))
            found = found if backward.outcome == "ok" != found.outcome else backward
        return _verdict(backend, found)
    except (Uncheckable, Unsupported) as error:
        return Verdict("unchecked", str(error))
    except Exception as error:
        detail = f"opcov could not check this case: {one_line(error)}"
        return Verdict("unchecked", detail, repeatable=False)


def _check(backend: Backend, case: Case, after_crash: bool) -> Verdict:
    try:
        if case.reader is not None:
            return check_aliasing(backend, case)
        trial = Trial.of(case)
        if after_crash:
            inner_calls(backend, trial, reference_for(trial).label)
        if trial.call.jit:
            return _check_compiled(backend, trial)
        forward = check_trial(backend, trial)
        if not trial.call.wrt or forward.outcome in (*FAILURES, "unchecked"):
            return forward
        return _both(forward, check_gradient(backend, trial))
    except (Uncheckable, Unsupported) as error:
        return Verdict("unchecked", str(error))


def _check_compiled(backend: Backend, trial: Trial) -> Verdict:
    found = assess(backend, trial)
    if not found.failed:
        return _verdict(backend, found)
    # A call that fails anyway has the same blocker in every mode.
    eager = check_trial(backend, replace(trial, call=replace(trial.call, jit=False)))
    if eager.outcome in FAILURES:
        return eager
    return replace(_verdict(backend, found), causes=causes_of(backend, found))


def check_gradient(backend: Backend, trial: Trial) -> Verdict:
    trial = gradient_trial(trial)
    return check_trial(backend, trial) if trial.call.wrt else Verdict("ok")


def _both(forward: Verdict, backward: Verdict) -> Verdict:
    """The worse of a call's two passes, with the evidence of both."""
    order = ("ok", "fallback", "imprecise")
    is_worse = backward.outcome not in order[: order.index(forward.outcome)]
    if backward.outcome in ("error", "missing", "unchecked"):
        causes = tuple(
            replace(c, detail=f"differentiating it: {c.detail}") for c in backward.causes
        )
        backward = replace(backward, detail=f"differentiating it: {backward.detail}", causes=causes)
    return replace(
        backward if is_worse else forward,
        lowerings=tuple(dict.fromkeys(forward.lowerings + backward.lowerings)),
        fallbacks=()
        if backward.causes
        else tuple(dict.fromkeys(forward.fallbacks + backward.fallbacks)),
        notes=tuple(dict.fromkeys(forward.notes + backward.notes)),
    )


def check_trial(backend: Backend, trial: Trial) -> Verdict:
    found = assess(backend, trial)
    if found.failed:
        provisional = replace(_verdict(backend, found), causes=(own_cause(backend, found),))
        backend.notify(replace(backend.position, verdict=provisional))
    if found.failed and trial.views:
        flat = assess(backend, trial.without_views())
        if flat.failed:
            found = flat
        elif _a_view_fails(backend, trial):
            # That view has a case of its own, and this call is innocent.
            found = flat
            found.judgement.notes.append("checked on a copy, since the view before it fails")
        else:
            detail = f"when an argument is a view from {trial.views[-1].op}: {found.detail}"
            causes = (Cause(piece_behind_view(backend, found), found.outcome, detail),)
            return replace(_verdict(backend, found), detail=detail, causes=causes)
    verdict = _verdict(backend, found)
    return replace(verdict, causes=causes_of(backend, found)) if found.failed else verdict


def _a_view_fails(backend: Backend, trial: Trial) -> bool:
    return any(
        assess(backend, replace(trial.making(view), views=trial.views[:number])).failed
        for number, view in enumerate(trial.views)
    )


def _verdict(backend: Backend, found: Assessment) -> Verdict:
    reference, evidence = found.reference, found.attempt.evidence
    fallbacks = list(evidence.fallbacks)
    misplaced = found.attempt.result.misplaced if found.attempt.result else {}
    if not fallbacks and any(reference.output_slots.get(at) is not None for at in misplaced):
        fallbacks.append(reference.label)
    outcome, detail = found.outcome, found.detail
    if outcome == "ok" and not _reaches_backend(reference.trial):
        outcome, detail = "unchecked", "nothing in this call is on the backend"
    elif outcome == "ok" and fallbacks:
        outcome = "fallback"
    own, result = own_lowering(backend, found), found.attempt.result
    widths = outcome == "wrong" and result and differs_only_in_dtype(reference, result)
    return Verdict(
        outcome,
        detail,
        lowerings=tuple(evidence.lowerings or ([own] if own.kind == "override" else [])),
        fallbacks=() if found.failed else tuple(fallbacks),
        notes=(
            *found.judgement.notes,
            *dict.fromkeys(found.attempt.notes),
            *[OTHER_WIDTH] * bool(widths),
        ),
        rule=reference.rule.name,
        margin=found.judgement.margin,
        on_other_values=found.on_other_values,
        missing=backend.adapter.missing_op(error) if (error := found.attempt.error) else None,
    )


def _reaches_backend(trial: Trial) -> bool:
    """Outputs with a slot have been shown to be the backend's. Otherwise an input must be."""
    takes = any(slot not in trial.host for slot in trial.call.inputs)
    return takes or any(slot is not None for slot in trial.call.outputs)
