"""A script, in the form of a module whose `forward` runs it."""

import contextlib
import fcntl
import io
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from opcov.backends.routes import Route, Routes
from opcov.calls.call_keys import op_of
from opcov.calls.heap_trimming import give_memory_back
from opcov.records.modes import Mode
from opcov.records.op_names import base_name
from opcov.records.whole_model_jobs import GraphJob, ModelSource, Rerun
from opcov.tracers.loading.loaders import seed_everything
from opcov.tracers.programs import loops, method_calls
from opcov.tracers.programs.cuda import serving_cuda
from opcov.tracers.programs.execution import as_main, execute
from opcov.tracers.programs.side_effects import SideEffects, offline
from opcov.tracers.programs.transformers_loops import Listener, TransformersLoops
from opcov.worker.model.call_interception import Steering, Watcher
from opcov.worker.model.layer_errors import Taps
from opcov.worker.model.result_keys import Key, Values
from opcov.worker.model.script.gradients import GradientFile
from opcov.worker.model.script.host_services import changes_for
from opcov.worker.model.script.session import Backward, Diverged, Session
from opcov.worker.model.subject import Edit, Fresh, Live, Unavailable

# A script that makes these calls needs more of a backward pass than the gradients that it leaves.
_NEEDS_BACKWARD = frozenset(("register_hook", "retain_grad", "register_post_accumulate_grad_hook"))


class _Program(torch.nn.Module):
    def __init__(self, run: Callable[[], Values]) -> None:
        super().__init__()
        self._run = run

    def forward(self) -> list[tuple[Key, torch.Tensor]]:
        return list(self._run().items())


class LiveScript(Live):
    takes_own_gradients = True

    def __init__(
        self, model_source: ModelSource, mode: Mode, routes: Routes, edits: Sequence[Edit] = ()
    ) -> None:
        super().__init__(model_source, mode, edits)
        assert isinstance(model_source.script, Rerun)
        self._script, self._routes = model_source.script, routes
        near, scratch = (Path.cwd(), self._script.path.parent), model_source.job.scratch
        self._effects = SideEffects(near, scratch.parent.parent, self._script.folders)
        # By how it was steered, those of each run that led. The first was not steered at all.
        self._gradients: dict[Steering, GradientFile] = {}
        self._needs_backward = False
        self._first: Session | None = None
        self._watcher: Watcher | None = None
        self._own_methods: Collection[str] = ()
        self.latest: Session | None = None
        # A run on the backend ends once its outputs have this much error beside these.
        self.expected: Values = {}
        self.most_error = math.inf
        self.stopped_by: BaseException | None = None

    @property
    def module(self) -> torch.nn.Module:
        assert self._first is not None
        return self._first.modules

    @property
    def changed(self) -> set[str]:
        assert self._first is not None
        return self._first.changed

    def changes(self) -> tuple[str, ...]:
        """What a port must do for itself, of that which opcov does for the script."""
        assert self._first is not None
        return tuple(changes_for(self._routes.adapter, self._first.used))

    def attend(self, watcher: Watcher, own_methods: Collection[str]) -> None:
        self._watcher, self._own_methods = watcher, own_methods
        self.latest = self.stopped_by = None

    def repair(self, module: torch.nn.Module, repair: Edit) -> None:
        assert self.latest is not None
        self.latest.repair = repair

    @contextlib.contextmanager
    def fresh(self, runs: int, taps: Taps, route: Route | None) -> Iterator[Fresh]:
        watcher = self._watcher
        assert watcher is not None
        routes, backward = self._routes if route else None, self._backward(watcher)
        session = self.latest = Session(routes, self._own_methods, taps, backward, self._edits)
        session.on_first_call = lambda: setattr(self._effects, "is_at_work", True)
        session.expected_steps = self._first.stepped if self._first and route else ()
        session.expected, session.most_error = self.expected if route else {}, self.most_error
        yield _Program(lambda: self._run(session)), [((), {})] * runs
        if self._first is None:
            self._first = session
            ops = (base_name(op_of(signature)) for signature in watcher.log.sites)
            hooks = (m._backward_hooks or m._backward_pre_hooks for m in session.modules.modules())
            self._needs_backward = not _NEEDS_BACKWARD.isdisjoint(ops) or any(hooks)
        else:
            # Its weights are not to outlive the run.
            session.release()
        give_memory_back()

    def _backward(self, watcher: Watcher) -> Backward:
        """No gradient passes a call that is avoided, so then none is compared."""
        is_compared = self._mode.differentiates and not watcher.steering.avoided
        steering = watcher.steering if is_compared else Steering()
        if watcher.is_leading and (is_compared or self._first is None):
            file = self._gradients[steering] = GradientFile()
            return Backward(True, is_compared, file.append)
        stored = iter(self._gradients[steering])
        is_made = is_compared or self._needs_backward
        return Backward(is_made, is_compared, lambda own: next(stored, None))

    def _run(self, session: Session) -> Values:
        script = self._script
        with contextlib.ExitStack() as stack:
            # Runs in other modes would meet this one's files.
            lock = stack.enter_context(script.stdin.open("rb"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            stdin = stack.enter_context(io.FileIO(script.stdin))
            names = stack.enter_context(as_main(script.path, script.arguments, stdin))
            stack.callback(names.clear)
            stack.enter_context(offline())
            stack.enter_context(self._effects.undone())
            stack.enter_context(TransformersLoops(Listener()).ending())
            stack.enter_context(session.running())
            stack.enter_context(serving_cuda(session.used.add))
            stack.callback(loops.watches.clear)
            stack.callback(method_calls.entries.clear)
            loops.watches.append(loops.Repetition(dict(script.cuts)))
            method_calls.entries.append(session.call_method)
            torch.set_grad_enabled(True)
            seed_everything(0)
            try:
                execute(script.path, names)
            except Diverged as stop:
                self.stopped_by = stop.with_traceback(None)
            except SystemExit as ending:
                if ending.code:
                    raise
            return session.finish(names)

    def outputs(self, result: Any) -> Iterator[tuple[Key, Any]]:
        return iter(result)

    def variables(self, module: torch.nn.Module, inputs: Any) -> dict[str, torch.Tensor]:
        return {}


def live_script(job: GraphJob, routes: Routes, edits: Sequence[Edit] = ()) -> LiveScript:
    """For a job whose model is a script. Raises Unavailable if that is not to be run again."""
    assert isinstance(job.model_source, ModelSource)
    if isinstance(job.model_source.script, str):
        raise Unavailable(job.model_source.script)
    if not routes.can_move:
        raise Unavailable("the backend's adapter does not say how to move a module")
    if job.model_source.job.scope.dtype:
        raise Unavailable("--dtype casts a module, and not a script")
    return LiveScript(job.model_source, job.mode, routes, edits)
