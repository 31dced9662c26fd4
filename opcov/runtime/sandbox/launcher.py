"""The program that builds a sandbox, or enters one and becomes another program.

Only a process with one thread may change its namespaces, so this is a program of its own. Its first
argument is a step's name and that step's arguments, as JSON. Any others are the command to become.
"""

import json
import os
import sys
from pathlib import Path

BUILT = "built"


def _build(store: str, shared: list[str], places: list[str]) -> None:
    """Hold the namespace until the parent, which has opened it by then, closes standard input."""
    from opcov.runtime.sandbox import overlay

    overlay.build(Path(store), [*map(Path, shared)], [*map(Path, places)])
    print(BUILT, flush=True)
    sys.stdin.read()
    os._exit(0)


def _join(folder: str, namespaces: list[int]) -> None:
    from opcov.runtime.sandbox.syscalls import call

    for descriptor in namespaces:
        call("setns", descriptor, 0)
        os.close(descriptor)
    os.chdir(folder)


def _restrict(folder: str, writable: list[str]) -> None:
    from opcov.runtime.sandbox import landlock

    if paths := os.environ.get("PYTHONPATH"):
        # A backend that is found there must not be taken from the copy.
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    landlock.restrict(map(Path, writable))
    os.chdir(folder)
    os.environ["PWD"] = folder


def _main() -> None:
    sys.path.append(str(Path(__file__).parents[3]))
    (step, *arguments), command = json.loads(sys.argv[1]), sys.argv[2:]
    try:
        if step == "build":
            _build(*arguments)
        (_join if step == "join" else _restrict)(*arguments)
        os.execvp(command[0], command)
    except OSError as error:
        print(error.strerror, file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "__main__":
    _main()
