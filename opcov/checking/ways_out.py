"""Asking, for each blocked model that ran live, what would make it run today."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from opcov.backends.registry import Descriptor
from opcov.checking.repros_and_fixes import Guidance
from opcov.checking.tracing import Traced
from opcov.checking.whole_models import View
from opcov.records.guidance import Remedy
from opcov.records.modes import MODES
from opcov.records.verdicts import NARROWING, Cause, Verdict, WayOut, WholeModel
from opcov.records.whole_model_jobs import WHOLE_SCRIPT, GraphJob, ModelSource, Need, WayOutJob
from opcov.runtime.progress import progress
from opcov.runtime.worker_pool import Workers


def with_ways_out(
    pool: Workers,
    title: str,
    models: Mapping[View, Traced],
    whole_models: Mapping[View, WholeModel],
    verdicts: Mapping[str, Verdict],
    guidance: Guidance,
    backend: Descriptor,
) -> dict[View, WholeModel]:
    jobs = {}
    for view, traced in models.items():
        model_source, whole, mode = traced.model_source, whole_models[view], MODES[view[1]]
        if not isinstance(model_source, ModelSource) or whole.evidence != "live" or mode.exports:
            continue
        is_only_a_part = model_source.is_part and (
            not model_source.script
            or mode.compiles
            or any(each.route == WHOLE_SCRIPT for each in whole.routes)
        )
        needs = tuple(_needs(traced, view[1], whole, verdicts, guidance.remedies, backend))
        if needs and not is_only_a_part:
            model = GraphJob(None, frozenset(), mode=mode, model_source=model_source)
            jobs[view] = WayOutJob(view, model, needs)
    found = dict(whole_models)
    with progress(title, len(jobs)) as advance:
        for done in pool.run([job] for job in jobs.values()):
            way_out = done.result if isinstance(done.result, WayOut) else None
            found[done.job.view] = replace(whole_models[done.job.view], way_out=way_out)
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
