"""Judging the user's own edit as `opcov fix` judges its patches: the cases, and then the gate."""

import contextlib
from dataclasses import replace
from pathlib import Path

from opcov.backends.registry import describe
from opcov.errors import OpcovError
from opcov.fixing.blockers_by_name import failing_cases, require_patchable
from opcov.fixing.searching import by_cause, first_uncured
from opcov.fixing.verifying import spec_of
from opcov.gate.by_diff.change import change_of
from opcov.gate.by_diff.checkout import Repository, imported_module
from opcov.gate.by_diff.run import ByDiff
from opcov.gate.by_diff.session import session
from opcov.gate.by_diff.unblocked_models import LastRun
from opcov.gate.result import GateResult
from opcov.reports.run_layout import Defect, Layout
from opcov.runtime.resources import Resources


def judge_edit(layout: Layout, defect: Defect, ref: str, resources: Resources) -> GateResult | str:
    """The gate's result for the work tree, or else why the blocker is not cured there."""
    require_patchable(defect)
    descriptor, spec = describe(defect.backend), spec_of(layout, defect.backend)
    if not descriptor.is_python:
        raise OpcovError(
            f"{spec.name} must be built first. Build it, check the model again, and then run "
            f"`opcov gate --base {ref} --against {spec.name}@PYTHON`."
        )
    repository, cases = Repository.around(Path.cwd()), failing_cases(layout, defect)
    module = imported_module(repository, descriptor.package, spec.python)
    change = change_of(repository, module, ref, is_python=True)
    if not change:
        return f"No code of {spec.name} differs from {change.base}."
    settings = replace(layout.run.options.settings, cures=())
    with session(spec, None, settings, resources) as gating:
        base, head = gating.builds(change)
        with contextlib.closing(head):
            # This raises if the edit keeps the backend from starting.
            head.describe()
            old, new = (
                {
                    c: seen.verdict
                    for c, seen in build.examine(cases, "blame").items()
                    if seen.verdict
                }
                for build in (base, head)
            )
        # A case with a second cause cannot pass yet. It must only have lost this one.
        own = [case for case in cases if case.id not in old or len(old[case.id].causes) <= 1]
        left = [case for case, _ in by_cause(cases, new).get(defect.id, ())]
        if uncured := first_uncured([*own, *left], new):
            return uncured
        last = LastRun.of(layout.run, spec.name)
        last.by_op.setdefault(defect.first.op, list(cases))
        ByDiff(gating, change, repros=False, credits=False, last_run=last).compare(
            result := GateResult()
        )
    return result
