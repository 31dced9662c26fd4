"""Running an unmodified script as `__main__`, under the recorder and within limits."""

import contextlib
import os
import signal
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opcov.errors import shortened
from opcov.tracers.messages import Job, Progress
from opcov.tracers.programs import loops
from opcov.tracers.programs.captured import Captured, report
from opcov.tracers.programs.children import Children
from opcov.tracers.programs.cuda import serving_cuda
from opcov.tracers.programs.recorder import Mark, ProgramRecorder
from opcov.tracers.programs.refusals import last_words, refusal, renaming_by_copy
from opcov.tracers.programs.rewriting import HELPERS, rewriting_imports, rewritten
from opcov.tracers.recording.sites import explained

# A loop outside the script's own file cannot be ended, so the script is, after so many quiet steps.
_QUIET_STEPS = 60
_MOST_CALLS = 100_000
# A child process is stopped so long before the script, which waits for what it recorded.
_HANDING_IN_SECONDS = 5


class _Stopped(BaseException):
    """Not an Exception, so that the script's own handlers let it through."""


class _Limited(ProgramRecorder):
    def __init__(self) -> None:
        super().__init__()
        self._last_news = (0, 0)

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
    report(script.run(), job, notify)


class _Script:
    def __init__(self, job: Job) -> None:
        self._path, self._recorder = Path(job.target.location), _Limited()
        self._arguments, self._seconds = job.target.arguments, job.seconds / 2
        self._deadline = time.monotonic() + self._seconds
        self._watch = loops.Watch(self._recorder)
        folder = Path(tempfile.mkdtemp(dir=job.scratch))
        self._children = Children(self._recorder, folder, self._path)

    def run(self) -> Captured:
        path, main = self._path, types.ModuleType("__main__")
        vars(main).update(HELPERS, __file__=str(path))
        sys.modules["__main__"] = main
        sys.argv[:], sys.path[:0] = [str(path), *self._arguments], [str(path.parent)]
        # What it prints is discarded, so that the last line of the log is one of its errors.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        loops.watches.append(self._watch)
        try:
            code = rewritten(path, path.parent)
            with (
                self._stopping(),
                renaming_by_copy(),
                rewriting_imports(path.parent),
                self._children.recording(self._run_child),
                self._recorder.watching(),
                serving_cuda(),
            ):
                exec(code, vars(main))
        except (_Stopped, Exception, SystemExit) as error:
            self._note_ending(error, "the script")
        loops.watches.clear()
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
        captured.notes += self._watch.notes()
        captured.graph.gaps += self._watch.gaps()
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
        elif cut := next(iter(self._watch.ended), None):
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
