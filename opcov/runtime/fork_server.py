"""A fork server: it imports a handler's libraries once, then forks a worker on each request.

Run as a script under any interpreter, it loads the opcov that this file is part of, so
nothing has to be installed beside a backend.
"""

import contextlib
import faulthandler
import gc
import importlib
import importlib.util
import os
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, NoReturn, Protocol


class Handler(Protocol):
    """Made once in the server, which must stay safe to fork. `start` runs in each worker."""

    def start(self) -> Any: ...

    def run(self, job: Any, notify: Callable[[Any], None]) -> Any: ...


def serve(control: Connection, lifeline: int, make_handler: Callable[[], Handler]) -> NoReturn:
    try:
        _watch(lifeline, control)
        gc.disable()
        try:
            handler = make_handler()
        except Exception as error:
            traceback.print_exc()
            control.send(_failure(error))
            os._exit(1)
        # The libraries' objects live for good. Each collection would visit, and so copy, them all.
        gc.freeze()
        # Tracing and compiling make many objects and few cycles.
        gc.set_threshold(20_000)
        gc.enable()
        control.send(("ready", None))
        while True:
            request, argument = control.recv()
            if request == "spawn":
                control.send(_spawn(handler, control, log=argument))
            elif request == "import":
                _preload(argument)
            else:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(argument, signal.SIGKILL)
                control.send(os.waitstatus_to_exitcode(os.waitpid(argument, 0)[1]))
    finally:
        os._exit(1)


def _preload(modules: list[str]) -> None:
    gc.disable()
    for name in modules:
        # A model that needs it will fail to import it, and say so.
        with contextlib.suppress(Exception, SystemExit):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def _watch(lifeline: int, control: Connection) -> None:
    """Kill this process group, hung workers included, once the main process is gone."""
    if os.fork() == 0:
        control.close()
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)


def _spawn(handler: Handler, control: Connection, log: str) -> int:
    descriptor = reduction.recv_handle(control)
    if pid := os.fork():
        os.close(descriptor)
        return pid
    try:
        control.close()
        _redirect_output(log)
        # Held until the exit, or the main process would kill this one before it has said why.
        connection = Connection(descriptor)
        _work(handler, connection)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _redirect_output(log: str) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = sys.stderr = open(descriptor, "w", buffering=1, errors="replace")  # noqa: SIM115
    faulthandler.disable()


def _work(handler: Handler, connection: Connection) -> None:
    try:
        connection.send(("ready", handler.start()))
    except Exception as error:
        connection.send(_failure(error))
        return
    while True:
        result = handler.run(connection.recv(), lambda note: connection.send(("note", note)))
        connection.send(("done", result))


def _failure(error: Exception) -> tuple[str, str]:
    from opcov.errors import one_line

    return "failed", one_line(error)


def _main() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    package = os.path.join(os.path.dirname(here), "__init__.py")
    spec = importlib.util.spec_from_file_location("opcov", package)
    assert spec is not None and spec.loader is not None
    sys.modules["opcov"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["opcov"])

    control, lifeline = Connection(int(sys.argv[1])), int(sys.argv[2])
    # A model file that parses its own command line must not see these.
    del sys.argv[1:]

    def make_handler() -> Handler:
        entry, arguments = control.recv()
        module, _, name = entry.partition(":")
        return getattr(importlib.import_module(module), name)(*arguments)

    serve(control, lifeline, make_handler)


if __name__ == "__main__":
    _main()
