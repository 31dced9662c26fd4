"""Running an unmodified script as `__main__`, under the recorder and within limits."""

import ast
import contextlib
import io
import signal
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opcov.errors import shortened
from opcov.tracers.messages import Job, Progress
from opcov.tracers.programs import loops
from opcov.tracers.programs.captured import report
from opcov.tracers.programs.cuda import serving_cuda
from opcov.tracers.programs.recorder import ProgramRecorder
from opcov.tracers.programs.refusals import refusal, renaming_by_copy
from opcov.tracers.recording.sites import explained

# A loop outside the script's own file cannot be ended, so the script is, after so many quiet steps.
_QUIET_STEPS = 60
_MOST_CALLS = 100_000


class _Stopped(BaseException):
    """Not an Exception, so that the script's own handlers let it through."""


class _Limited(ProgramRecorder):
    def __init__(self) -> None:
        super().__init__()
        self._last_news = (0, 0)

    def progress(self) -> tuple[int, int]:
        """Asked by the script's own loops, which can be ended and so need no harder stop."""
        self._last_news = (self.steps, len(self.kinds))
        return self._last_news

    def count_step(self) -> None:
        super().count_step()
        if len(self.kinds) > self._last_news[1]:
            self._last_news = (self.steps, len(self.kinds))
        if self.steps - self._last_news[0] > _QUIET_STEPS:
            raise _Stopped(f"{_QUIET_STEPS} steps brought no new calls")
        if len(self.builder.graph.steps) > _MOST_CALLS:
            raise _Stopped(f"it reached the limit of {_MOST_CALLS:,} calls")


def trace_script(job: Job, notify: Callable[[Progress], None]) -> None:
    path, recorder = Path(job.target.location), _Limited()
    captured, errors = recorder.captured, io.StringIO()
    watch = loops.Watch(recorder.progress)
    loops.watches.append(watch)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(loops.HELPERS, __file__=str(path))
    sys.argv[:], sys.path[:0] = [str(path), *job.target.arguments], [str(path.parent)]
    try:
        tree = loops.Rewriter().visit(ast.parse(path.read_bytes(), str(path)))
        code = compile(ast.fix_missing_locations(tree), str(path), "exec", dont_inherit=True)
        with (
            _stopping_after(job.seconds / 2),
            renaming_by_copy(),
            contextlib.redirect_stderr(errors),
            recorder.watching(),
            serving_cuda(),
        ):
            exec(code, vars(main))
    except _Stopped as why:
        captured.ending = f"the rest of the script, which was stopped when {why}"
    except (Exception, SystemExit) as error:
        captured.ending = _ending(error, errors.getvalue().strip().split("\n")[-1])
    loops.watches.clear()
    captured.notes += (
        f"the loop at {path.name}:{line} was stopped once its steps brought no new calls"
        for line in sorted(watch.ended)
    )
    report(captured, job, notify)


def _ending(error: Exception | SystemExit, said: str) -> str | None:
    """What was left unchecked. `said` is the last line that the script wrote to standard error."""
    if not isinstance(error, SystemExit):
        how, what, said = "raised", explained(error), ""
    elif error.code:
        how, what = "exited:", error.code if isinstance(error.code, str) else said or str(error)
    else:
        return None
    if why := refusal(error, said):
        return f"the rest of the script, since {why}: {shortened(what)}"
    return f"the rest of the script, which {how} {shortened(what, 400)}"


@contextlib.contextmanager
def _stopping_after(seconds: float) -> Iterator[None]:
    def stop(*_: Any) -> None:
        raise _Stopped(f"it reached the limit of {seconds:g} s, which is half of --trace-timeout")

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
