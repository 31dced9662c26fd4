"""Running an unmodified script as `__main__`, under the recorder and within limits."""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opcov.calls.heap_trimming import give_memory_back
from opcov.calls.nested_tensors import reachable_tensors
from opcov.errors import shortened
from opcov.records.whole_model_jobs import Rerun
from opcov.tracers.messages import Job, Progress
from opcov.tracers.programs import loops, method_calls
from opcov.tracers.programs.child_processes import Children
from opcov.tracers.programs.cuda import serving_cuda
from opcov.tracers.programs.execution import CopiedInput, as_main, execute
from opcov.tracers.programs.recorder import Mark, ProgramRecorder
from opcov.tracers.programs.sandbox_limits import last_words, refusal
from opcov.tracers.programs.side_effects import SideEffects
from opcov.tracers.programs.to_recordings import Captured, report
from opcov.tracers.programs.transformers_loops import Listener, TransformersLoops
from opcov.tracers.recording.call_sites import explained

# A loop outside the script's own file cannot be ended, so the script is, after so many quiet steps.
_QUIET_STEPS = 60
_MOST_CALLS = 100_000
# A child process is stopped so long before the script, which waits for what it recorded.
_HANDING_IN_SECONDS = 5


class _Stopped(BaseException):
    """Not an Exception, so that the script's own handlers let it through."""


class _Limited(ProgramRecorder, Listener):
    def __init__(self, on_first_call: Callable[[], None]) -> None:
        super().__init__()
        self._last_news, self._on_first_call = (0, 0), on_first_call
        # The kinds of call after each token of the generation that is running.
        self._kinds_by_token: list[int] = []
        self._is_skimming = False

    def after_token(self, count: int) -> None:
        """Once two tokens bring no new call, the rest are left to the live run."""
        kinds = self._kinds_by_token = [*self._kinds_by_token[: count - 1], self.mark().kinds]
        if kinds[-3:] == [kinds[-1]] * 3 and not self.is_paused:
            self.is_paused = self._is_skimming = True

    def after_generation(self, result: Any) -> None:
        if self._is_skimming:
            for tensor in reachable_tensors(result):
                self.builder.place(tensor)
            self.is_paused = self._is_skimming = False

    def after_batch(self) -> None:
        self.mark()

    def mark(self) -> Mark:
        """Asked for by the script's own loops, which can be ended and so need no harder stop."""
        self._last_news = (self.steps, len(self.kinds))
        return super().mark()

    def count_step(self) -> None:
        super().count_step()
        if len(self.kinds) > self._last_news[1]:
            self._last_news = (self.steps, len(self.kinds))
        if self.steps - self._last_news[0] > _QUIET_STEPS:
            raise _Stopped(f"{_QUIET_STEPS} steps brought no new calls")
        if len(self.builder.graph.steps) > _MOST_CALLS:
            raise _Stopped(f"it reached the limit of {_MOST_CALLS:,} calls")


def trace_script(job: Job, notify: Callable[[Progress], None]) -> None:
    script = _Script(job)
    with script.process() as names:
        captured = script.run(names)
        # Its results hold on to all that autograd saved for them.
        names.clear()
        give_memory_back()
        report(captured, job, notify, script.rerun(captured))


class _Script:
    def __init__(self, job: Job) -> None:
        self._path, self._recorder = Path(job.target.location), _Limited(self._begin_work)
        self._arguments, self._seconds = job.target.arguments, job.seconds / 2
        self._deadline = time.monotonic() + self._seconds
        self._watch = loops.Watch(self._recorder)
        folder = Path(tempfile.mkdtemp(dir=job.scratch))
        self._children = Children(self._recorder, folder, self._path)
        self._stdin = folder / "stdin"
        self._effects = SideEffects((Path.cwd(), self._path.parent), job.scratch.parent.parent, ())
        self._library_loops = TransformersLoops(self._recorder)

    def process(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return as_main(self._path, self._arguments, CopiedInput(self._stdin))

    def rerun(self, captured: Captured) -> Rerun | str:
        """How to run it again as it ran here, or why that cannot be."""
        if captured.ending:
            return "it did not run to its end"
        if self._children.were_started:
            return "it starts other processes"
        cuts, folders = tuple(self._watch.cuts.items()), tuple(self._effects.made_early)
        return Rerun(self._path, self._arguments, self._stdin, cuts, folders, bool(captured.losses))

    def _begin_work(self) -> None:
        self._effects.is_at_work = True

    def run(self, names: dict[str, Any]) -> Captured:
        loops.watches.append(self._watch)
        method_calls.entries.append(self._recorder.call_method)
        try:
            with (
                self._effects.undone(),
                self._stopping(),
                self._library_loops.ending(),
                self._children.recording(self._run_child),
                self._recorder.watching(),
                serving_cuda(),
            ):
                execute(self._path, names)
        except (_Stopped, Exception, SystemExit) as error:
            self._note_ending(error, "the script")
        loops.watches.clear()
        method_calls.entries.clear()
        if self._children.is_child:
            # One that `os.fork` made.
            self._children.hand_in(self._finished())
            os._exit(0)
        captured = self._finished()
        self._children.add_to(captured)
        return captured

    def _run_child(self, work: Callable[[], None]) -> None:
        try:
            with self._stopping(early=_HANDING_IN_SECONDS):
                work()
        except _Stopped as error:
            self._note_ending(error, "a child process")
        except (Exception, SystemExit) as error:
            self._note_ending(error, "a child process")
            raise
        finally:
            self._children.hand_in(self._finished())

    def _finished(self) -> Captured:
        captured = self._recorder.captured
        captured.notes += (*self._watch.notes(), *self._library_loops.ended.values())
        captured.unreached += self._watch.gaps()
        captured.graph.gaps += captured.unreached
        return captured

    def _note_ending(self, error: BaseException, whose: str) -> None:
        """What was left unchecked, and why."""
        said = ""
        if isinstance(error, _Stopped):
            self._recorder.captured.ending = f"the rest of {whose}, which was stopped when {error}"
            return
        if not isinstance(error, SystemExit):
            how, what = "raised", explained(error)
        elif error.code:
            said = last_words()
            how, what = "exited:", error.code if isinstance(error.code, str) else said or str(error)
        else:
            return
        if why := refusal(error, said):
            ending = f"since {why}: {shortened(what)}"
        elif isinstance(error, EOFError) and os.path.samestat(os.fstat(0), os.stat(os.devnull)):
            ending = f"since it has no terminal to read from; pipe its input: {shortened(what)}"
        elif cut := next(iter((*self._watch.ended, *self._library_loops.ended)), None):
            cause = f"opcov's stopping the loop at {cut} may have caused"
            ending = f"after an error that {cause}: {shortened(what, 400)}"
        else:
            ending = f"which {how} {shortened(what, 400)}"
        self._recorder.captured.ending = f"the rest of {whose}, {ending}"

    @contextlib.contextmanager
    def _stopping(self, early: float = 0) -> Iterator[None]:
        def stop(*_: Any) -> None:
            raise _Stopped(
                f"it reached the limit of {self._seconds:g} s, which is half of --trace-timeout"
            )

        signal.signal(signal.SIGALRM, stop)
        signal.setitimer(signal.ITIMER_REAL, max(self._deadline - time.monotonic() - early, 1))
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
