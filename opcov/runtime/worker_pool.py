"""Running jobs in workers that may crash, hang or outgrow their memory."""

import contextlib
import math
import os
import signal
import subprocess
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Literal, Protocol

import psutil

from opcov.records.jobs import Stage
from opcov.records.verdicts import Outcome
from opcov.runtime import fork_server
from opcov.runtime.sandbox.session import confined

_POLL_SECONDS = 0.1
_START_SECONDS = 600
# Compilers keep what they built, so workers are replaced before that adds up.
_RECYCLE_BYTES = 1792 << 20
# Each program also holds several of a process's 65,530 memory mappings, which are slow to count.
_RECYCLE_MAPPINGS, _COUNTED_EVERY = 30_000, 200
# Every call makes and drops large arrays. With these, glibc reuses their memory and takes new
# memory in huge pages, in place of a page fault for each 4 KiB. Compilers drop many small blocks.
_ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432"
    ":glibc.malloc.trim_threshold=268435456:glibc.malloc.tcache_count=4096",
    # JAX would take most of a GPU's memory at its start.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


class StartError(Exception):
    """A server or worker did not come up."""


@dataclass(frozen=True)
class Limits:
    workers: int
    # Since the job began or last sent a note.
    seconds: float
    memory_bytes: int
    recycle_bytes: int = _RECYCLE_BYTES


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a job whose worker did not survive it."""

    how: Literal["crash", "timeout", "memory"]
    detail: str

    @property
    def outcome(self) -> Outcome:
        return "timeout" if self.how == "timeout" else "crash"

    @property
    def text(self) -> str:
        return f"the worker {self.detail}"


@dataclass(frozen=True)
class Done:
    job: Any
    result: Any
    notes: list[Any]
    seconds: float

    @property
    def last_stage(self) -> Stage:
        return next((note for note in reversed(self.notes) if isinstance(note, Stage)), Stage())


class Workers(Protocol):
    def run(
        self,
        batches: Iterable[Sequence[Any]],
        single_use: bool = False,
        tag: Callable[[Any], Hashable] | None = None,
        later: list[Any] | None = None,
    ) -> Iterator[Done]: ...


class Server:
    """The main process's end of a fork server. Closing it kills the server and its workers."""

    def __init__(self, scratch: Path, has_input: bool = False) -> None:
        """With `has_input`, its workers read what is piped to this process."""
        self._scratch = scratch
        # A prompt would go unseen, so nothing waits for a terminal.
        self._input = None if has_input and not os.isatty(0) else subprocess.DEVNULL
        self._log = self.new_log()
        self._control, self._far_control = Pipe()
        self._far_lifeline, self._lifeline = os.pipe()
        self._process: subprocess.Popen[bytes] | None = None
        self._pid = 0
        self._ready = False
        # Called again and again while jobs run. It may raise, which abandons them.
        self.between_results: Callable[[], None] = lambda: None

    def execute(self, python: str, env: Mapping[str, str], entry: str, *arguments: Any) -> None:
        """Start under an interpreter, with the handler `module:Class` made from `arguments`."""
        descriptors = (self._far_control.fileno(), self._far_lifeline)
        command, inherited = confined(
            [python, fork_server.__file__, *map(str, descriptors)], env.get("TMPDIR")
        )
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=self._input,
                stdout=log,
                stderr=log,
                env={**_ALLOCATOR, **os.environ, **env},
                pass_fds=(*descriptors, *inherited),
                start_new_session=True,
            )
        self._started(self._process.pid)
        with contextlib.suppress(OSError):
            self._control.send((entry, arguments))

    def fork(self, make_handler: Callable[[], fork_server.Handler]) -> None:
        """Start as a copy of this process, so that the handler can use its objects."""
        with warnings.catch_warnings():
            # Libraries warn that their threads do not survive. The copy uses none of them.
            warnings.simplefilter("ignore")
            pid = os.fork()
        if pid == 0:
            os.setsid()
            os.close(self._lifeline)
            self._control.close()
            fork_server.serve(self._far_control, self._far_lifeline, make_handler)
        self._started(pid)

    def _started(self, pid: int) -> None:
        self._pid = pid
        self._far_control.close()
        os.close(self._far_lifeline)

    def preload(self, modules: Iterable[str]) -> None:
        """Import these once, for all workers from now on. This does not wait."""
        with contextlib.suppress(OSError):
            self._control.send(("import", sorted(modules)))

    def new_log(self) -> Path:
        with NamedTemporaryFile(dir=self._scratch, suffix=".log", delete=False) as log:
            return Path(log.name)

    def spawn(self) -> "Worker":
        if not self._ready:
            _await_ready(self._control, self._log)
            self._ready = True
        near, far = Pipe()
        log = self.new_log()
        try:
            self._control.send(("spawn", str(log)))
            reduction.send_handle(self._control, far.fileno(), self._pid)
            far.close()
            process = psutil.Process(self._control.recv())
        except (EOFError, OSError):
            raise StartError("its fork server was killed") from None
        return Worker(process, near, log, _await_ready(near, log))

    def reap(self, worker: "Worker") -> int:
        """Kill a worker if it still lives, and return its exit status."""
        try:
            self._control.send(("reap", worker.process.pid))
            return self._control.recv()
        except (EOFError, OSError):
            raise StartError("its fork server was killed") from None
        finally:
            worker.connection.close()

    def close(self) -> None:
        os.close(self._lifeline)
        self._control.close()
        if self._pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
            if self._process is None:
                os.waitpid(self._pid, 0)
            else:
                self._process.wait()


def _await_ready(connection: Connection, log: Path) -> Any:
    if not connection.poll(_START_SECONDS):
        raise StartError(f"it did not start within {_START_SECONDS} s")
    try:
        state, content = connection.recv()
    except (EOFError, OSError):
        raise StartError(f"it died while starting{_last_words(log)}") from None
    if state == "failed":
        raise StartError(content)
    return content


def _last_words(log: Path, start: int = 0) -> str:
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - 2000))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return f": {lines[-1].strip()[:200]}" if lines else ""


@dataclass
class Worker:
    process: psutil.Process
    connection: Connection
    log: Path
    greeting: Any
    jobs_done: int = 0
    # The job at hand comes first.
    batch: deque[Any] = field(default_factory=deque)
    notes: list[Any] = field(default_factory=list)
    began_at: float = 0
    heard_at: float = 0
    weighed_at: float = 0
    log_start: int = 0
    tags: set[Hashable] = field(default_factory=set)
    _mappings: int = 0

    def memory(self) -> int:
        """Resident memory, less mapped files, which the system can drop."""
        try:
            info = self.process.memory_info()
        except psutil.Error:
            return 0
        return info.rss - getattr(info, "shared", 0)

    def mappings(self) -> int:
        """As they were last counted. Only Linux limits them, and lists them."""
        if self.jobs_done % _COUNTED_EVERY == 0:
            with contextlib.suppress(OSError):
                self._mappings = Path(f"/proc/{self.process.pid}/maps").read_bytes().count(b"\n")
        return self._mappings


class Pool:
    def __init__(self, source: Server, limits: Limits) -> None:
        self._server = source
        self.limits = limits
        self._idle: list[Worker] = []

    def _spawn(self) -> Worker:
        return self._server.spawn()

    def greeting(self) -> Any:
        """What the handler's `start` returns."""
        if not self._idle:
            self._idle.append(self._spawn())
        return self._idle[0].greeting

    def retire_idle(self) -> None:
        while self._idle:
            self._server.reap(self._idle.pop())

    def run(
        self,
        batches: Iterable[Sequence[Any]],
        single_use: bool = False,
        tag: Callable[[Any], Hashable] | None = None,
        later: list[Any] | None = None,
    ) -> Iterator[Done]:
        """Run every job. A batch stays with one worker, unless each job is to have a fresh one.

        Batches whose jobs have one tag go to the same worker, as long as others have work too.
        The caller may add jobs to `later` between results, which go before others of their tag.
        """
        pending: dict[Hashable, deque[deque[Any]]] = defaultdict(deque)
        for batch in filter(None, batches):
            pending[tag and tag(batch[0])].append(deque(batch))
        if single_use and pending:
            self.retire_idle()
        busy: list[Worker] = []
        while pending or busy or later:
            while later:
                job = later.pop(0)
                pending[tag and tag(job)].appendleft(deque([job]))
            while pending and len(busy) < self.limits.workers:
                worker = self._idle.pop() if self._idle else self._spawn()
                worker.batch = self._next_batch(pending, worker, busy)
                self._begin(worker)
                busy.append(worker)
            wait([worker.connection for worker in busy], _POLL_SECONDS)
            try:
                self._server.between_results()
            except Exception:
                for worker in busy:
                    self._server.reap(worker)
                raise
            for worker in list(busy):
                finished, result = self._attend(worker)
                if not finished:
                    continue
                seconds = time.monotonic() - worker.began_at
                done = Done(worker.batch.popleft(), result, worker.notes, seconds)
                worker.jobs_done += 1
                is_spent = single_use or getattr(done.job, "spoils_worker", False)
                is_alive = not isinstance(result, Lost) and self._keeps(worker, is_spent)
                if is_alive and worker.batch:
                    self._begin(worker)
                else:
                    busy.remove(worker)
                    self._idle += [worker] * is_alive
                    if worker.batch:
                        pending[tag and tag(done.job)].appendleft(worker.batch)
                yield done
                break

    def _next_batch(
        self, pending: dict[Hashable, deque[deque[Any]]], worker: Worker, busy: list[Worker]
    ) -> deque[Any]:
        taken = set().union(*(other.tags for other in (*busy, *self._idle))) - worker.tags
        chosen = min(pending, key=lambda tag: (tag not in worker.tags, tag in taken))
        if chosen not in taken:
            worker.tags.add(chosen)
        batch = pending[chosen].popleft()
        if not pending[chosen]:
            del pending[chosen]
        return batch

    def _begin(self, worker: Worker) -> None:
        worker.notes = []
        worker.began_at = worker.heard_at = time.monotonic()
        worker.log_start = worker.log.stat().st_size
        with contextlib.suppress(OSError):
            worker.connection.send(worker.batch[0])

    def _keeps(self, worker: Worker, is_spent: bool) -> bool:
        """Ends a worker that is used up. The rest of a batch needs what its first job prepared."""
        memory = worker.memory()
        is_worn = memory > self.limits.recycle_bytes or worker.mappings() > _RECYCLE_MAPPINGS
        if is_spent or memory > self.limits.memory_bytes // 2 or (is_worn and not worker.batch):
            self._server.reap(worker)
            return False
        return True

    def _attend(self, worker: Worker) -> tuple[bool, Any]:
        """Whether the worker's job is over, and its result."""
        try:
            while worker.connection.poll():
                kind, content = worker.connection.recv()
                if kind == "done":
                    return True, content
                worker.notes.append(content)
                worker.heard_at = time.monotonic()
        except (EOFError, OSError):
            status = self._server.reap(worker)
            if status == -signal.SIGKILL:
                return True, Lost("memory", "was killed, most likely for want of memory")
            ending = _describe_exit(status)
            return True, Lost("crash", ending + _last_words(worker.log, worker.log_start))
        if time.monotonic() - worker.weighed_at < _POLL_SECONDS / 2:
            return False, None
        worker.weighed_at = time.monotonic()
        latest = worker.notes[-1] if worker.notes else None
        usual = min(self.limits.seconds, getattr(worker.batch[0], "patience", math.inf))
        seconds = getattr(latest, "patience", None) or usual
        if worker.memory() > self.limits.memory_bytes:
            limit = self.limits.memory_bytes / 2**30
            lost = Lost("memory", f"went over the memory limit of {limit:.1f} GiB")
        elif time.monotonic() - worker.heard_at > seconds:
            lost = Lost("timeout", f"gave no answer in {seconds:g} s")
        else:
            return False, None
        self._server.reap(worker)
        return True, lost


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"died of {names.get(-status, f'signal {-status}')}"
