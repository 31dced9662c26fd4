"""Shrinking a failing case, and finding what it takes to trigger the failure."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from opcov.calls import python_source
from opcov.calls.arguments import REFUSALS, Unsupported, short_name
from opcov.errors import one_line
from opcov.records.cases import Case
from opcov.records.guidance import ExplainJob, Explanation, Tried
from opcov.records.op_groups import STRUCTURED
from opcov.worker.backend import Backend
from opcov.worker.explain.stubs import fooled_by
from opcov.worker.explain.write_repro import Subject, write_scripts
from opcov.worker.judge.assess import Assessment, Uncheckable, assess, reference_for
from opcov.worker.judge.blame import causes_of
from opcov.worker.judge.comparison import Judgement
from opcov.worker.judge.differentiation import gradient_trial
from opcov.worker.judge.size_reduction import reduced
from opcov.worker.trial import Trial, is_inexact
from opcov.worker.vary import trial_edits
from opcov.worker.vary.cases import hostile_values

# Runs on the backend for shrinking, and for the whole search.
_SHRINK_RUNS = 24
_RUNS = 56
# A converter gets so many times fewer, since each is a conversion of its own.
_CONVERSION_COST = 3
# A tensor this small is as short to write out as a pattern.
_TINY = 6
_STRUCTURED = 64
_WRITTEN_OUT = 256
# Further values for a regression test, on which lowerings that are nearly right go wrong.
_OTHER_VALUES = (
    *("true and false", "all true", "all false", "integers of both signs"),
    *("ties and halves", "negative values", "values around 25"),
)
_OTHER_TESTS = 3
_REPAIRABLE = 10_000


def explain(backend: Backend, job: ExplainJob) -> Explanation:
    triggers: tuple[str, ...]
    try:
        if job.case.reader is not None:
            triggers = ("A write through one view, then a read through another.",)
            subject = _aliased(job)
        else:
            triggers, subject = _Search(backend, replace(job, case=_most_telling(job))).run()
    except Exception as error:
        return Explanation(obstacle=f"it did not fail again ({one_line(error)})")
    try:
        return replace(write_scripts(backend.adapter, job.cause, subject), triggers=triggers)
    except Unsupported as error:
        if job.search:
            # Shrinking can leave indices out of range, which not every CPU kernel refuses.
            return replace(explain(backend, replace(job, search=False)), triggers=triggers)
        return Explanation(triggers, obstacle=str(error))


def _most_telling(job: ExplainJob) -> Case:
    """The first case that no stub would pass, or else the one that the fewest would."""
    counts = {}
    for case in (job.case, *job.spares):
        with contextlib.suppress(*REFUSALS):
            trial = Trial.of(reduced(case) or case)
            counts[case.id] = len(fooled_by(trial, job.cause.lowering.op)), case
            if not counts[case.id][0]:
                break
    return min(counts.values(), key=lambda pair: pair[0], default=(0, job.case))[1]


def _aliased(job: ExplainJob) -> Subject:
    """Any values show a lost write."""
    case = reduced(job.case) or job.case
    trial, sources = Trial.of(case), {}
    tensors = dict(trial.tensors)
    for slot, tensor in trial.tensors.items():
        if is_inexact(tensor) and tensor.numel() > _TINY and tensor.is_contiguous():
            tensors[slot], sources[slot] = python_source.patterned(
                next(iter(python_source.PATTERNS)), slot, tensor
            )
    reference = reference_for(replace(trial, tensors=tensors))
    return Subject(reference, Judgement(), sources, case.later_views, case.reader)


def _failing_trial(backend: Backend, case: Case, is_fatal: bool) -> Trial:
    """The plainest form of a case that fails: small, not compiled, and forward only."""
    for each in filter(None, (reduced(case), case)):
        trial = Trial.of(each)
        forms = [replace(trial, call=replace(trial.call, jit=False))] * trial.call.jit + [trial]
        forms += [gradient_trial(trial)] if trial.call.wrt else []
        if is_fatal:
            return forms[-1]
        if found := next((form for form in forms if assess(backend, form).failed), None):
            return found
    raise Uncheckable("it passes")


class _Search:
    def __init__(self, backend: Backend, job: ExplainJob) -> None:
        self._backend = backend
        self._job = job
        self._runs = 0
        self._sources: dict[int, str] = {}
        self._is_fatal = job.cause.verdict in ("crash", "timeout")
        self._trial = _failing_trial(backend, job.case, self._is_fatal)
        self._first = None if self._is_fatal else assess(backend, self._trial)

    def run(self) -> tuple[tuple[str, ...], Subject]:
        original, triggers = self._trial, []
        if self._job.search:
            self._sharpen()
            self._shrink()
            triggers = self._simplify_values()
            if not self._has_the_same_cause():
                self._trial, self._sources, triggers = original, {}, []
            if self._job.cause.verdict == "missing":
                triggers = ["Any call that reaches it."]
            else:
                triggers = [*self._triggers(), *triggers] or [
                    "Nothing narrower was found: no variation that was tried passes."
                ]
        if self._is_fatal:
            return tuple(triggers), Subject(reference_for(self._trial), Judgement(), self._sources)
        # This may have failed on other values or in float32, and the repro must do the same.
        final = assess(self._backend, self._trial)
        sources = self._sources if final.reference.trial is self._trial else {}
        others = tuple(itertools.islice(self._on_other_values(final), _OTHER_TESTS))
        return tuple(triggers), Subject(final.reference, final.judgement, sources, others=others)

    def _on_other_values(self, failure: Assessment) -> Iterator[tuple[str, Subject]]:
        """The same call on values that the backend gets right, or wrong in the same way."""
        trial = failure.reference.trial
        if not self._job.search or trial.views or trial.call.vjp or trial.call.exported:
            return
        varied = {text: each for text, _, each in hostile_values(trial)}
        for text in (text for text in _OTHER_VALUES if text in varied):
            is_small = sum(t.numel() for t in varied[text].tensors.values()) <= _WRITTEN_OUT
            if is_small and _is_valid(varied[text]):
                found = assess(self._backend, varied[text])
                if found.outcome == "ok" or _alike(found, failure):
                    yield text, Subject(found.reference, Judgement(), {})

    def _fails(self, trial: Trial, budget: int = _RUNS) -> bool | None:
        """Whether a variation fails like the original. None if it is invalid or fails otherwise."""
        budget //= _CONVERSION_COST if self._backend.converts(trial.call) else 1
        if self._runs >= budget or not _is_valid(trial):
            return None
        self._runs += 1
        if self._runs <= len(self._job.known):
            return self._job.known[self._runs - 1].fails
        fails = None
        with contextlib.suppress(Uncheckable):
            found = assess(self._backend, trial)
            if found.outcome in ("ok", "imprecise"):
                fails = False
            elif self._first and found.reference.trial is trial and _alike(found, self._first):
                fails = True
        self._backend.notify(Tried(fails))
        return fails

    def _has_the_same_cause(self) -> bool:
        if self._is_fatal or self._trial.views:
            return True
        found = assess(self._backend, self._trial)
        causes = causes_of(self._backend, found) if found.failed else ()
        return any(cause.lowering.id == self._job.cause.lowering.id for cause in causes)

    def _stubs_passing(self, trial: Trial) -> set[str]:
        return fooled_by(trial, self._job.cause.lowering.op) if _is_valid(trial) else set()

    def _is_as_telling(self, trial: Trial) -> bool:
        """Pooling a 2x2 image to 2x2 still fails, but returning the input would cure it."""
        passing = self._stubs_passing(trial)
        return not passing or passing <= self._stubs_passing(self._trial)

    def _sharpen(self) -> None:
        """While a stub would pass, try other values and larger sizes."""
        passing = self._stubs_passing(self._trial)
        for other in _livelier(self._trial) if passing else ():
            fewer = self._stubs_passing(other)
            if fewer < passing and self._fails(other, _SHRINK_RUNS):
                self._trial, passing = other, fewer
            if not passing:
                break

    def _shrink(self) -> None:
        if self._trial.views and self._fails(flat := self._trial.without_views()):
            self._trial = flat
        for axes in list(trial_edits.axis_groups(self._trial)):
            now = min(self._trial.tensors[slot].shape[axis] for slot, axis in axes)
            # Sizes of 0 and 1 are special cases with faults of their own.
            for size in (size for size in (2, 3, 4, 6, 8, 16, 32) if size < now):
                smaller = trial_edits.shrunk(self._trial, axes, size)
                if self._is_as_telling(smaller) and self._fails(smaller, _SHRINK_RUNS):
                    self._trial = smaller
                    break

    def _simplify_values(self) -> list[str]:
        """Put patterns in place of the values that do not matter, and describe those that do."""
        triggers = []
        is_structured = self._trial.call.op in STRUCTURED
        for slot, tensor in list(self._trial.tensors.items()):
            # A pattern is no box or symmetric matrix, and a right fix might treat it differently.
            keeps_structure = is_structured and tensor.numel() <= _STRUCTURED
            # A few indices say more than a pattern would.
            is_short = tensor.numel() <= (0 if is_inexact(tensor) else _WRITTEN_OUT)
            if is_short or keeps_structure:
                continue
            passes = False
            for pattern in (
                python_source.PATTERNS if is_inexact(tensor) else python_source.WHOLE_PATTERNS
            ):
                values, text = python_source.patterned(pattern, slot, tensor)
                changed = replace(self._trial, tensors={**self._trial.tensors, slot: values})
                fails = self._fails(changed) if self._is_as_telling(changed) else None
                if fails:
                    self._trial, self._sources[slot] = changed, text
                    break
                passes |= fails is False
            if passes and slot not in self._sources:
                triggers.append(f"The values of {self._name(slot)}, {_summary(tensor)}.")
        return triggers

    def _triggers(self) -> Iterator[str]:
        trial = self._trial
        if trial.call.jit:
            yield "Compiling it."
        if trial.call.vjp:
            yield "Differentiating it: the forward pass is right."
        if trial.views:
            yield f"An argument that is a view: `{python_source.expression(trial.views[-1])}`."
        if trial.host and self._fails(replace(trial, host=frozenset())) is False:
            yield "An argument that is on the CPU."
        if (
            trial.call.grad != "off"
            and not trial.call.vjp
            and self._fails(replace(trial, call=replace(trial.call, grad="off"))) is False
        ):
            yield "`torch.inference_mode()`." if trial.call.grad == "inference" else "Gradients on."
        for name, value, others in trial_edits.other_arguments(trial, reference_for(trial).label):
            for other, call in others:
                if self._fails(_made_valid(replace(trial, call=call))) is False:
                    absent = other is trial_edits.ABSENT
                    way_out = "without it" if absent else f"with `{python_source.argument(other)}`"
                    yield f"`{name}={python_source.argument(value)}`: it passes {way_out}."
                    break
        for slot, tensor in trial.tensors.items():
            name = self._name(slot)
            changes = []
            if tensor.dtype != torch.float32:
                cast = (tensor.real if tensor.is_complex() else tensor).float()
                changes.append(
                    (cast, f"{name} is {short_name(tensor.dtype)}: it passes as float32.")
                )
            if not is_inexact(tensor) and tensor.dtype != torch.bool and (tensor < 0).any():
                changes.append((tensor.clamp(min=0), f"{name} holds a negative number."))
            if tensor.dtype == torch.bool and not tensor.all():
                changes.append(
                    (
                        torch.ones_like(tensor),
                        f"{name} is false somewhere: it passes if all is true.",
                    )
                )
                # What would be said of its dtype and pattern follows from this, if it holds.
                empty = ~tensor.any(-1, keepdim=True)
                if empty.any() and not empty.all() and self._passes_with(slot, tensor | empty):
                    yield f"{name} hides a whole row: it passes if each row has a true element."
                    continue
            yield from (text for values, text in changes if self._passes_with(slot, values))
        yield from self._size_triggers()

    def _passes_with(self, slot: int, values: torch.Tensor) -> bool:
        trial = self._trial
        return self._fails(replace(trial, tensors={**trial.tensors, slot: values})) is False

    def _name(self, slot: int) -> str:
        """A tensor by the name of its argument, with the variable that holds it in the repro."""
        call, variable = self._trial.call, python_source.variable(slot)
        names = trial_edits.parameters(call, reference_for(self._trial).label)
        given = (*zip(names, call.args, strict=False), *call.kwargs.items())
        name = next((name for name, value in given if value == {"tensor": slot}), None)
        return f"`{name}` (`{variable}` in the repro)" if name else f"`{variable}`"

    def _size_triggers(self) -> Iterator[str]:
        trial, found = self._trial, []
        for axes in reversed(list(trial_edits.axis_groups(trial))):
            if any(pair in found for pair in axes):
                continue
            size = trial.tensors[axes[0][0]].shape[axes[0][1]]
            if self._fails(trial_edits.resized(trial, axes, size + 1)) is False:
                found += axes
                where = " and ".join(f"dimension {axis} of {self._name(s)}" for s, axis in axes)
                yield f"A size of {size} in {where}: it passes with {size + 1}."


def _is_valid(trial: Trial) -> bool:
    try:
        reference_for(trial)
    except Uncheckable:
        return False
    return True


def _livelier(trial: Trial) -> Iterator[Trial]:
    def varied(each: Trial, scale: int) -> Trial:
        pattern = next(iter(python_source.PATTERNS))
        tensors = {
            slot: (python_source.patterned(pattern, slot, t.float())[0] * scale).to(t.dtype)
            for slot, t in each.tensors.items()
        }
        return replace(each, tensors=tensors)

    if sum(tensor.numel() for tensor in trial.tensors.values()) > _REPAIRABLE:
        return
    trial = trial.without_views()
    yield from (varied(trial, scale) for scale in (1, 10))
    for axes in trial_edits.axis_groups(trial):
        size = trial.tensors[axes[0][0]].shape[axes[0][1]]
        grown = trial_edits.resized(trial, axes, 2 * size + 1)
        yield from (varied(grown, 10), grown)


def _made_valid(trial: Trial) -> Trial:
    """Another `groups` or `ceil_mode` may need one axis to change with it."""
    if sum(tensor.numel() for tensor in trial.tensors.values()) > _REPAIRABLE:
        return trial
    sizes = sorted({size for tensor in trial.tensors.values() for size in tensor.shape})
    axes = trial_edits.axes_of(trial)
    repairs = (trial_edits.resized(trial, [pair], size) for pair in axes for size in sizes)
    return next(filter(_is_valid, itertools.chain([trial], repairs)), trial)


def _alike(found: Assessment, first: Assessment) -> bool:
    def signature(each: Assessment) -> tuple[object, ...]:
        return each.outcome, each.judgement.kind, type(each.attempt.error)

    return signature(found) == signature(first)


def _summary(tensor: torch.Tensor) -> str:
    if not tensor.isfinite().all():
        return "which include NaN or infinity"
    values = tensor.abs() if tensor.is_complex() else tensor
    return f"which run from {float(values.min()):.4g} to {float(values.max()):.4g}"
