"""From comparisons to a result: one difference for each op and way of differing."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from opcov.checking.repros_and_fixes import Guidance
from opcov.formats.files import repro_file
from opcov.gate.policy import REGRESSIONS, Change, Comparison
from opcov.gate.result import Difference, Gap, GateResult
from opcov.records.cases import Case
from opcov.records.verdicts import Verdict

# Looks for repros of some cases, which have these verdicts.
Explain = Callable[[Mapping[str, Case], Mapping[str, Verdict]], Guidance]
# So many regressions get a repro, from so many of their cases.
_EXPLAINED, _TRIED = 8, 2
# A change that is only the milder form of another, where an op has both.
_LESSER: dict[Change, tuple[Change, str]] = {
    "degraded": ("broken", "wrong"),
    "host": ("pytorch", "pytorch"),
}


def conclude(
    result: GateResult,
    backend: str,
    python: str,
    comparisons: Sequence[Comparison],
    explain: Explain | None,
    outdating: Sequence[Change] = (),
) -> None:
    """`outdating` are the changes after which a stored record must be brought up to date."""
    groups: dict[tuple[str, Change, str, str | None], list[Comparison]] = defaultdict(list)
    for each in comparisons:
        # One route runs much code, and several edits may break it.
        groups[each.op, each.change, each.kind, None if each.case else each.source].append(each)
    for key in list(groups):
        if key[1] in _LESSER and (graver := groups.get((key[0], *_LESSER[key[1]], key[3]))):
            graver += groups.pop(key)
    worse = [sorted(group, key=plainness) for key, group in groups.items() if key[1] in REGRESSIONS]
    worse.sort(key=lambda g: (REGRESSIONS.index(g[0].change), -len(_models(g)), g[0].op, g[0].kind))
    scripts = _scripts(explain, worse[:_EXPLAINED]) if explain else {}
    for group in worse:
        best = next((each for each in group if each.case and each.case.id in scripts), group[0])
        found = _difference(backend, best, group)
        if best.case and (script := scripts.get(best.case.id)):
            file = repro_file(backend, found.op, found.kind, best.case.id)
            found = replace(found, repro=file, script=script, python=python)
        result.regressions.append(found)
        result.failing.setdefault(found.op, []).extend(filter(None, [best.case]))
    for (op, change, *_), group in sorted(groups.items(), key=lambda item: -len(_models(item[1]))):
        if change == "unrun":
            detail = group[0].after.detail if group[0].after else ""
            result.gaps.append(Gap("unrun", op, cases=len(group), detail=detail))
        elif change == "fixed" or change in outdating:
            found = _difference(backend, min(group, key=plainness), group)
            result.fixes += [found] * (change == "fixed")
            result.outdated += [found] * (change in outdating)
    for each in {each.op: each for each in comparisons if each.flaky}.values():
        once = replace(each, after=each.flaky)
        result.flaky.append(_difference(backend, once, [once]))


def plainness(comparison: Comparison) -> tuple[object, ...]:
    """The least is the best example: one that has been placed and explained, plain and small."""
    case, after = comparison.case, comparison.after
    is_lesser = comparison.change in _LESSER
    is_bare = (is_lesser, comparison.source is None, not (after and after.causes))
    if case is None:
        return (*is_bare, True)
    call = case.call
    is_dressed = (call.jit, bool(call.wrt), bool(case.hostile), not call.op.startswith("torch."))
    return (*is_bare, False, *is_dressed, size_of(case), case.id)


def size_of(case: Case) -> float:
    """Empty and zero-dimensional tensors make poor examples, and count as large."""
    sizes = [math.prod(spec.shape) for spec in case.tensors]
    return sum(sizes) + 1e6 * (0 in sizes) + 1e3 * (max(sizes, default=2) == 1)


def call_of(case: Case) -> str:
    return f"{case.call.op}({case.arguments})" + (f" with {case.probe}" if case.probe else "")


def _models(group: Iterable[Comparison]) -> tuple[str, ...]:
    own = (each for each in group if not (each.case and each.case.probe))
    return tuple(sorted({model for each in own for model, _ in each.users}))


def _difference(backend: str, best: Comparison, group: Sequence[Comparison]) -> Difference:
    call = best.case and best.case.call
    return Difference(
        backend,
        best.op,
        best.change,
        best.kind,
        best.source,
        best.call,
        "compiled" if call and call.jit else "gradient" if call and call.wrt else "eager",
        best.before.outcome if best.before else "absent",
        best.slowdown[1] if best.slowdown else best.after.detail if best.after else "",
        len({each.case.id if each.case else each.call for each in group}),
        _models(group),
        tuple(sorted({model for each in group for model, _ in each.users})),
        frozenset(user for each in group for user in each.users),
    )


def _scripts(explain: Explain, groups: Sequence[Sequence[Comparison]]) -> dict[str, str]:
    tried = [(each.case, each.after) for group in groups for each in group[:_TRIED]]
    failing = [(case, verdict) for case, verdict in tried if case and verdict and verdict.causes]
    if not failing:
        return {}
    guidance = explain({case.id: case for case, _ in failing}, {c.id: v for c, v in failing})
    return {case: each.repro for (_, case), each in guidance.explanations.items() if each.repro}
