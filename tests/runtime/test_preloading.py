"""A fork server imports a library once for all of its workers."""

import sys
from contextlib import closing

from opcov.runtime.worker_pool import Limits, Pool, Server

HANDLER = """
import sys

class Handler:
    def start(self):
        pass

    def run(self, job, notify):
        return getattr(sys.modules.get(job), "IMPORTER", None)
"""


def test_workers_share_one_import_and_a_broken_library_costs_nothing(tmp_path):
    (tmp_path / "handler.py").write_text(HANDLER)
    (tmp_path / "library.py").write_text("import os\nIMPORTER = os.getpid()")
    (tmp_path / "broken.py").write_text("raise SystemExit(1)")
    with closing(Server(tmp_path)) as server:
        server.execute(sys.executable, {"PYTHONPATH": str(tmp_path)}, "handler:Handler")
        server.preload(["absent", "broken", "library"])
        pool = Pool(server, Limits(1, 30, 1 << 30))
        first, second = (done.result for done in pool.run([["library"]] * 2, single_use=True))
    assert first is not None and first == second
