"""The cheapest way to run a blocked model today, found by running it so.

A setting of its library costs nothing, and an edit to the model little. The workaround comes last,
since it may send calls to the CPU.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Sequence

from opcov.backends.routes import Routes
from opcov.records.guidance import JAX_GRADIENTS, Cure
from opcov.records.verdicts import NARROWING, WayOut
from opcov.records.whole_model_jobs import ModelSource, Need, Rerun, WayOutJob
from opcov.worker.backend import Backend
from opcov.worker.model.library_settings import SETTINGS, Setting
from opcov.worker.model.module_repairs import both, repairs_of
from opcov.worker.model.route_comparison import Trials
from opcov.worker.model.running import Runner, RunVariant
from opcov.worker.model.script.check import ScriptTrials
from opcov.worker.model.script.subject import live_script
from opcov.worker.model.subject import LiveModel, Unavailable

_X64 = 'Call `jax.config.update("jax_enable_x64", True)` first.'


def find_way_out(backend: Backend, job: WayOutJob) -> WayOut | None:
    useful = [setting for setting in SETTINGS if any(map(setting.avoids, job.needs))]
    for settings in [useful] * bool(useful) + [[]]:
        rest = [n for n in job.needs if not any(setting.avoids(n) for setting in settings)]
        if all(need.cure or need.is_in_model for need in rest):
            with contextlib.suppress(Unavailable), contextlib.ExitStack() as stack:
                for setting in settings:
                    stack.enter_context(setting.within())
                if found := _tried(backend, job, settings, rest):
                    return found
    return None


def _tried(
    backend: Backend, job: WayOutJob, settings: Sequence[Setting], needs: Sequence[Need]
) -> WayOut | None:
    adapter, model_source, mode = backend.adapter, job.model.model_source, job.model.mode
    assert isinstance(model_source, ModelSource)
    routes: Routes = pkgutil.resolve_name(adapter.routes)(adapter)
    cures: list[Cure] = list(dict.fromkeys(need.cure for need in needs if need.cure))
    kinds, edits = [cure.kind for cure in cures], [setting.edit for setting in settings]
    trials: Trials
    if isinstance(model_source.script, Rerun):
        live = live_script(job.model, routes, edits)
        route = next(iter(routes.of_a_script(model_source.script.takes_gradients)), None)
        trials = ScriptTrials(Runner(backend, routes, live, mode, model_source.job.seconds), False)
        kinds += [JAX_GRADIENTS.kind] * bool(route and route.has_stand_in)
        module, others = live.module, live.changes()
    else:
        model, route = LiveModel(model_source, mode, edits), routes.of(mode)[0]
        trials = Trials(Runner(backend, routes, model, mode, model_source.job.seconds), False)
        module, others = model.module, ()
    wanted = {need.name for need in needs if need.is_in_model}
    repairs = [each for each in repairs_of(module, routes.device) if each.name in wanted]
    widens = NARROWING in wanted
    if route is None or len(repairs) + widens < len(wanted):
        return None
    variant = RunVariant(repair=functools.reduce(both, (each.edit for each in repairs), None))
    with contextlib.ExitStack() as stack:
        for cure in cures:
            stack.enter_context(adapter.curing(cure))
        stack.enter_context(adapter.widened() if widens else contextlib.nullcontext())
        if trials.run(route, variant).grade != "right":
            return None
    changes = (*(s.advice for s in settings), *(r.advice for r in repairs), *[_X64] * widens)
    return WayOut(changes + others, tuple(dict.fromkeys(kinds)))
