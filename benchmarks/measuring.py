"""The time and peak memory of some work, with all the processes that it starts."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil


@dataclass
class Cost:
    seconds: float = 0
    # Proportional set sizes, in which pages that forked processes share count once.
    peak_gib: float = 0
    # The most that any one process held: resident memory less mapped files, and open files.
    process_gib: float = 0
    open_files: int = 0

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gib:.1f} GiB"


@contextlib.contextmanager
def measured() -> Iterator[Cost]:
    cost, finished = Cost(), threading.Event()

    def watch() -> None:
        while not finished.wait(2):
            total = 0
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    memory = process.memory_full_info()
                    total += memory.pss
                    cost.process_gib = max(cost.process_gib, (memory.rss - memory.shared) / 2**30)
                    cost.open_files = max(cost.open_files, process.num_fds())
            cost.peak_gib = max(cost.peak_gib, total / 2**30)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    try:
        yield cost
    finally:
        cost.seconds = time.perf_counter() - start
        finished.set()


def opcov(*arguments: object, **variables: object) -> subprocess.CompletedProcess[str]:
    """Run the command. Status 1 is a gate's answer, and any other but 0 ends the benchmark."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-m", "opcov", *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode not in (0, 1) or "Traceback" in done.stderr:
        sys.exit(done.stderr)
    return done


if __name__ == "__main__":
    with measured() as cost:
        print(opcov(*sys.argv[1:]).stdout)
    print(cost)
