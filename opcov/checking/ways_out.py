"""Asking, for each blocked model that ran live, what would make it run today."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from opcov.backends.descriptors import Descriptor
from opcov.checking.explaining import Guidance
from opcov.checking.tracing import Traced
from opcov.checking.whole_models import View
from opcov.records.guidance import Remedy
from opcov.records.modes import MODES
from opcov.records.verdicts import NARROWING, Cause, Verdict, WayOut, WholeModel
from opcov.records.wholes import WHOLE_SCRIPT, Blueprint, GraphJob, Need, WayOutJob
from opcov.runtime.pool import Workers
from opcov.runtime.progress import progress


def with_ways_out(
    pool: Workers,
    title: str,
    models: Mapping[View, Traced],
    wholes: Mapping[View, WholeModel],
    verdicts: Mapping[str, Verdict],
    guidance: Guidance,
    backend: Descriptor,
) -> dict[View, WholeModel]:
    jobs = {}
    for view, traced in models.items():
        blueprint, whole, mode = traced.blueprint, wholes[view], MODES[view[1]]
        if not isinstance(blueprint, Blueprint) or whole.evidence != "live" or mode.exports:
            continue
        is_only_a_part = blueprint.is_part and (
            not blueprint.script
            or mode.compiles
            or any(each.route == WHOLE_SCRIPT for each in whole.routes)
        )
        needs = tuple(_needs(traced, view[1], whole, verdicts, guidance.remedies, backend))
        if needs and not is_only_a_part:
            model = GraphJob(None, frozenset(), mode=mode, blueprint=blueprint)
            jobs[view] = WayOutJob(view, model, needs)
    found = dict(wholes)
    with progress(title, len(jobs)) as advance:
        for done in pool.run([job] for job in jobs.values()):
            way_out = done.result if isinstance(done.result, WayOut) else None
            found[done.job.view] = replace(wholes[done.job.view], way_out=way_out)
            advance()
    return found


def _needs(
    traced: Traced,
    mode: str,
    whole: WholeModel,
    verdicts: Mapping[str, Verdict],
    remedies: Mapping[str, Remedy],
    backend: Descriptor,
) -> Iterator[Need]:
    causes: dict[str, Cause] = {}
    sources, excused = defaultdict[str, set[str]](set), dict(whole.excused)
    uses = (use for use in traced.trace.modes[mode].uses if use.case.id not in excused)
    met = [(cause, use.sites) for use in uses for cause in verdicts[use.case.id].causes]
    for cause, sites in (*met, *((each.cause, (each.site,)) for each in whole.findings)):
        causes.setdefault(cause.lowering.id, cause)
        sources[cause.lowering.id].update(site.source for site in sites)
    for key, cause in causes.items():
        is_in_model = key == NARROWING or cause.lowering.kind == "program"
        name = NARROWING if key == NARROWING else cause.lowering.op
        cure = backend.cure_of(remedies.get(key), cause.lowering.source)
        yield Need(name, frozenset(sources[key]), cure, is_in_model)
