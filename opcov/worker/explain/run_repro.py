"""Running a repro on the backend, to see that it fails and what it compares."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch._tensor_str import printoptions

from opcov.errors import one_line
from opcov.records.guidance import ReproJob, Shown
from opcov.worker.backend import Backend

_SHOWN = 1200


def run_repro(backend: Backend, job: ReproJob) -> int:
    """Run a repro as its own `__main__`, and return the exit status that Python would give."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "repro.py")
        path.write_text(job.script, encoding="utf-8")
        try:
            with torch.enable_grad():
                runpy.run_path(str(path), run_name="__main__")
        except SystemExit as stop:
            return int(stop.code or 0)
        except Exception as error:
            names = _script_globals(error, path)
            if "expected" in names:
                observed = _text(names["observed"]) if "observed" in names else one_line(error)
                backend.notify(Shown(_text(names["expected"]), observed))
            if job.is_silent and not ("observed" in names or isinstance(error, AssertionError)):
                return 2
            # A script that fails before it has the CPU's answer, or starts a child, shows nothing.
            return 1 if {"expected", "command"} & names.keys() else 2
    return 0


def _script_globals(error: Exception, path: Path) -> dict[str, Any]:
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename != str(path):
        traceback = traceback.tb_next
    return traceback.tb_frame.f_globals if traceback else {}


def _text(values: list[Any]) -> str:
    def shown(value: Any) -> str:
        is_plain = type(value) is torch.Tensor
        return f"shape {list(value.shape)}\n{value}" if is_plain else type(value).__name__

    with printoptions(threshold=64, edgeitems=3, linewidth=64, precision=5):
        return "\n".join(map(shown, values))[:_SHOWN]
