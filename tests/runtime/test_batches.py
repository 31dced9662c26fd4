"""A batch stays with one worker, since its later jobs use what its first has prepared."""

import sys
from contextlib import closing

import pytest

from opcov.runtime.worker_pool import Limits, Pool, Server

HANDLER = """
import os

class Handler:
    def start(self):
        pass

    def run(self, job, notify):
        return os.getpid()
"""


@pytest.mark.parametrize("recycle_bytes", [1 << 30, 1])
def test_neither_tags_nor_recycling_split_a_batch(tmp_path, recycle_bytes):
    (tmp_path / "handler.py").write_text(HANDLER)
    batches = [[(batch, job) for job in range(6)] for batch in range(4)]
    with closing(Server(tmp_path)) as server:
        server.execute(sys.executable, {"PYTHONPATH": str(tmp_path)}, "handler:Handler")
        pool = Pool(server, Limits(2, 30, 1 << 30, recycle_bytes))
        ran = {done.job: done.result for done in pool.run(batches, tag=lambda job: sum(job) % 3)}
    assert [len({ran[job] for job in batch}) for batch in batches] == [1] * 4
    assert len(set(ran.values())) == (4 if recycle_bytes == 1 else 2)
