"""The processes that a script starts. Those of `multiprocessing` are recorded as it is itself."""

import contextlib
import multiprocessing.context
import os
import pickle
import re
import subprocess
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock

from opcov.tracers.loading.pickled_models import without_modes
from opcov.tracers.programs.recorder import ProgramRecorder
from opcov.tracers.programs.rewriting import is_own
from opcov.tracers.programs.to_recordings import Captured
from opcov.tracers.recording.call_sites import current_frames, source_line

_STARTS = (
    (subprocess.Popen, "__init__"),
    *((os, name) for name in ("system", "execv", "execve", "posix_spawn", "posix_spawnp")),
)
_PYTHON = re.compile(r"python|torchrun|accelerate|deepspeed|\.(py|sh)\b")
# Each process numbers its tensors from its id times this.
_SLOTS = 10**9


class Children:
    """Each leaves a file in `folder` at its first recorded call, and fills it as it ends."""

    def __init__(self, recorder: ProgramRecorder, folder: Path, script: Path) -> None:
        self._recorder, self._folder, self._script = recorder, folder, script
        self._parent = os.getpid()
        # Whether the script started any, other than a data loader's.
        self.were_started = False

    @property
    def is_child(self) -> bool:
        return os.getpid() != self._parent

    @contextlib.contextmanager
    def recording(self, run: Callable[[Callable[[], None]], None]) -> Iterator[None]:
        """`run` is given a child's work, and is to hand in what that did."""
        original, contexts = BaseProcess.start, multiprocessing.context

        def start(process: Any) -> None:
            self.were_started |= not self._recorder.is_paused
            work = process.run
            process.run = lambda: run(work)
            try:
                original(process)
            finally:
                del process.run

        os.register_at_fork(after_in_child=self._begin)
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(BaseProcess, "start", start))
            for owner, name in _STARTS:
                stack.enter_context(
                    mock.patch.object(owner, name, self._noting(getattr(owner, name)))
                )
            # A fork has the recorder and the rewritten script, which a new interpreter would lack.
            for kind in (contexts.SpawnProcess, contexts.ForkServerProcess):
                for name in ("_Popen", "_after_fork"):
                    if forking := getattr(contexts.ForkProcess, name, None):
                        stack.enter_context(mock.patch.object(kind, name, staticmethod(forking)))
            yield

    def hand_in(self, captured: Captured) -> None:
        if captured.graph.steps or captured.graph.gaps or captured.ending:
            partial = self._file().with_suffix(".part")
            with without_modes():
                partial.write_bytes(pickle.dumps(captured))
            partial.replace(self._file())

    def add_to(self, captured: Captured) -> None:
        for file in sorted(self._folder.glob("*.pickle"), key=lambda file: int(file.stem)):
            self.were_started = True
            if content := file.read_bytes():
                captured.extend(pickle.loads(content))
            else:
                captured.graph.gaps.append(
                    "a child process that was killed, or outlived the script"
                )

    def _begin(self) -> None:
        self._recorder.start_over(os.getpid() * _SLOTS, self._file().touch)

    def _file(self) -> Path:
        return self._folder / f"{os.getpid()}.pickle"

    def _noting(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            given = (each for each in args[:2] if not isinstance(each, subprocess.Popen))
            self._note_program(str((*given, kwargs.get("args"))))
            return start(*args, **kwargs)

        return noted

    def _note_program(self, command: str) -> None:
        caller = next((frame for frame in current_frames() if source_line([frame])), ("", 0))
        if not is_own(caller[0], self._script.parent):
            return
        self.were_started = True
        is_snippet = re.search(r"[ ']-c[ ']", command) and "torch" not in command
        if _PYTHON.search(command) and not is_snippet:
            self._recorder.builder.gap(f"the program that it starts at {source_line([caller])}")
