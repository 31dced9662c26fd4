"""A backend's workers on the nodes of a Dask cluster.

A Dask task only hands its batch to opcov's own subprocesses on that node, so a case that crashes
or hangs costs the cluster nothing.
"""

import contextlib
import logging
import tempfile
import threading
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opcov.errors import OpcovError, one_line
from opcov.formats.files import scratch_folder
from opcov.records.backends import BackendInfo
from opcov.records.jobs import Later, Source, Survey
from opcov.records.options import Scope
from opcov.records.verdicts import WholeModel
from opcov.records.whole_model_jobs import GraphJob
from opcov.runtime import cluster_builds
from opcov.runtime.environments import resolve_backend
from opcov.runtime.local_workers import LocalWorkers, trusted
from opcov.runtime.resources import Resources
from opcov.runtime.worker_pool import Done, StartError

# Enough jobs to make a task's overhead small, and few enough to lose little with a node.
_TASK_JOBS = 16
_GRAPH_BYTES = 1 << 30
_WAIT_SECONDS = 30


@dataclass(frozen=True)
class _Setup:
    run: str
    backend: str
    scope: Scope
    resources: Resources
    # What the user has chosen on the client, which a node must not replace with its own.
    sources: dict[str, Source]
    variables: dict[str, str]
    # What every node must have, once the first ones have been asked.
    build: str | None = None
    on_accelerator: bool = False


class ClusterWorkers:
    def __init__(self, backend: str, scope: Scope, resources: Resources) -> None:
        try:
            import distributed
        except ImportError:
            raise OpcovError("--scheduler needs Dask. Install opcov's `dask` extra.") from None
        self._dask: Any = distributed
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        choices = cluster_builds.sources(backend, scope.settings), cluster_builds.variables()
        self._setup = _Setup(uuid.uuid4().hex, backend, scope, resources, *choices)
        self._later = Later(is_remote=True)
        self._nodes: list[tuple[BackendInfo, Survey | None]] = []
        try:
            self._client = self._dask.Client(resources.scheduler, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise OpcovError(
                f"No Dask scheduler answers at {resources.scheduler} ({one_line(error, 120)}). "
                "Give its address, such as tcp://HOST:8786."
            ) from None

        versions = self._client.get_versions()
        nodes = (versions["scheduler"], *versions["workers"].values())
        theirs = {node["packages"]["distributed"] for node in nodes} - {distributed.__version__}
        if theirs:
            self._client.close()
            raise OpcovError(
                f"The cluster has distributed {min(theirs)}, and this machine "
                f"{distributed.__version__}. Install the same version on all."
            )
        self._lease = self._client.submit(_Lease, self._setup.run)

    def close(self) -> None:
        # A scheduler that has gone has nothing left to release.
        with contextlib.suppress(OSError, RuntimeError):
            self._client.run(_release, self._setup.run, on_error="ignore")
        self._client.close()

    def describe(self) -> BackendInfo:
        if not self._nodes:
            self._await_nodes()
            addresses = list(self._client.nthreads())
            futures = [
                self._client.submit(
                    _greet,
                    self._setup,
                    self._lease,
                    workers=[a],
                    allow_other_workers=True,
                    pure=False,
                )
                for a in addresses
            ]
            self._nodes = list(map(self._result, futures))
            builds = {
                _build(*node): address for node, address in zip(self._nodes, addresses, strict=True)
            }
            if len(builds) > 1:
                listed = "; ".join(f"{address} has {build}" for build, address in builds.items())
                raise OpcovError(f"The nodes' backends differ: {listed}. Install the same on all.")
            on_accelerator = self._nodes[0][0].platform != "cpu"
            self._setup = replace(
                self._setup, build=next(iter(builds)), on_accelerator=on_accelerator
            )
        return self._nodes[0][0]

    def survey(self) -> Survey | None:
        """Only where the nodes are alike in everything, hardware included."""
        first, *others = (survey for _, survey in self._nodes)
        is_alike = all(other == first for other in others)
        return trusted(replace(first, later=self._later)) if first and is_alike else None

    def retire_idle(self) -> None:
        pass

    def run(
        self,
        batches: Iterable[Sequence[Any]],
        single_use: bool = False,
        tag: Callable[[Any], Hashable] | None = None,
        later: list[Any] | None = None,
    ) -> Iterator[Done]:
        self.describe()
        tasks = _tasks(batches)
        running = self._dask.as_completed(loop=self._client.loop)
        sent: dict[Any, list[Any]] = {}
        room = 2 * sum(self._client.nthreads().values())
        while True:
            while len(sent) < max(room, 2) and (jobs := next(tasks, None)):
                graph = jobs[0].path if isinstance(jobs[0], GraphJob) else None
                if graph and graph.stat().st_size > _GRAPH_BYTES:
                    why = "it is too large to send to a node; check it without --scheduler"
                    yield Done(jobs[0], WholeModel("inconclusive").cut_short(why), [], 0)
                    continue
                # Dask would look into a list for tasks of its own.
                parcel = _Parcel(
                    self._setup, jobs, single_use, graph.read_bytes() if graph else None
                )
                future = self._client.submit(parcel.run, self._lease, pure=False)
                sent[future] = jobs
                running.add(future)
            if not sent:
                return
            while not running.has_ready():
                with contextlib.suppress(self._dask.TimeoutError), self._client.as_current():
                    self._dask.wait(list(sent), _WAIT_SECONDS, "FIRST_COMPLETED")
                    break
                self._await_nodes()
                room = 2 * sum(self._client.nthreads().values())
            future = next(running)
            results, key = self._result(future)
            # The cache cannot follow a node that joined unlike the others, or that loaded more.
            self._later.is_in_doubt |= key != (self._nodes[0][1] and self._nodes[0][1].key)
            for job, done in zip(sent.pop(future), results, strict=True):
                yield replace(done, job=job)

    def _await_nodes(self) -> None:
        try:
            self._client.wait_for_workers(1, _WAIT_SECONDS)
        except Exception:
            raise OpcovError(
                f"The cluster at {self._setup.resources.scheduler} has no workers. Start some, and "
                "run again: finished cases are in the cache."
            ) from None

    def _result(self, future: Any) -> Any:
        try:
            return future.result()
        except (OpcovError, StartError):
            raise
        except self._dask.KilledWorker:
            raise OpcovError(
                "Dask workers keep dying under one task, most likely for want of memory. Give them "
                "more, and run again: finished cases are in the cache."
            ) from None
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            raise OpcovError(
                f"A task failed on the cluster: {one_line(error)}. "
                "Each node needs this version of opcov."
            ) from None


def _tasks(batches: Iterable[Sequence[Any]]) -> Iterator[list[Any]]:
    jobs: list[Any] = []
    for job in (job for batch in batches for job in batch):
        jobs.append(job)
        if len(jobs) == _TASK_JOBS or isinstance(job, GraphJob):
            yield jobs
            jobs = []
    yield from filter(None, [jobs])


def _build(info: BackendInfo, survey: Survey | None) -> str:
    versions = {info.name: info.version, **info.libraries}
    code = f", code {survey.build[:8]}" if survey else ""
    return f"{', '.join(map(' '.join, versions.items()))} on {info.platform}{code}"


# The rest runs on the nodes.


class _NodeServer:
    """One subprocess worker, used by one Dask thread at a time."""

    def __init__(self, setup: _Setup) -> None:
        self.lock = threading.Lock()
        cluster_builds.require_variables(setup.variables)
        with contextlib.ExitStack() as stack:
            self.scratch = stack.enter_context(scratch_folder())
            self.workers = LocalWorkers(
                resolve_backend(setup.backend), setup.scope, setup.resources, self.scratch
            )
            stack.callback(self.workers.close)
            self.workers.limits = replace(self.workers.limits, workers=1)
            self.node = (self.workers.describe(), self.workers.surveyed)
            cluster_builds.require_sources(setup.sources, self.workers)
            self.close = stack.pop_all().close


_servers: dict[str, list[_NodeServer]] = {}
_servers_lock = threading.Lock()


@contextlib.contextmanager
def _free_server(setup: _Setup) -> Iterator[_NodeServer]:
    with _servers_lock:
        servers = _servers.setdefault(setup.run, [])
        server = next((server for server in servers if server.lock.acquire(blocking=False)), None)
        if server is None and not (servers and setup.on_accelerator):
            servers.append(server := _NodeServer(setup))
            server.lock.acquire()
    if server is None:
        # An accelerator may admit only one process.
        server = servers[0]
        server.lock.acquire()
    try:
        yield server
    finally:
        server.lock.release()


def _release(run: str) -> None:
    with _servers_lock:
        idle = [server for server in _servers.get(run, ()) if server.lock.acquire(blocking=False)]
        _servers[run] = [server for server in _servers.get(run, ()) if server not in idle]
    for server in idle:
        server.close()


class _Lease:
    """Every task depends on this, so each node holds a copy until the client is gone, however."""

    def __init__(self, run: str) -> None:
        self._run = run

    def __del__(self) -> None:
        threading.Thread(target=_release, args=(self._run,), daemon=True).start()


def _greet(setup: _Setup, lease: _Lease) -> tuple[BackendInfo, Survey | None]:
    with _free_server(setup) as server:
        return server.node


class _Parcel:
    def __init__(
        self, setup: _Setup, jobs: list[Any], single_use: bool, graph: bytes | None
    ) -> None:
        self._setup, self._jobs, self._single_use, self._graph = setup, jobs, single_use, graph

    def run(self, lease: _Lease) -> tuple[list[Done], str | None]:
        """The results, and the key of the survey that covers them, if one does."""
        with (
            _free_server(self._setup) as server,
            tempfile.NamedTemporaryFile(dir=server.scratch) as file,
        ):
            if (build := _build(*server.node)) != self._setup.build:
                raise OpcovError(
                    f"A node joined with {build}, not {self._setup.build}. Install the same on all."
                )
            jobs = self._jobs
            if self._graph is not None:
                Path(file.name).write_bytes(self._graph)
                jobs = [replace(jobs[0], path=Path(file.name))]
            results = [
                replace(each, job=None) for each in server.workers.run([jobs], self._single_use)
            ]
            survey, later = server.node[1], server.workers.later
            if survey is None or survey.doubt or later.roots or later.is_in_doubt:
                return results, None
            return results, survey.key
