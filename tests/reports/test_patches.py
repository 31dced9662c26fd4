"""What `opcov fix` does from the run alone."""

import subprocess
from dataclasses import replace

from helpers import opcov
from sample_run import HOSTILE, POOL, TIES, sample_run

from opcov.formats.runfile import encode_run


def test_torch_xla_gets_the_test_and_the_files_to_touch(tmp_path):
    fault = replace(POOL, source="xla::avg_pool2d", detail=f"{HOSTILE}\ndiff --git a/x b/x")
    run = sample_run()
    ranking = [row for row in run.ranking if row.id == POOL.id]
    moved = {"backend": "torch_xla", "source": fault.source, "detail": fault.detail}
    run = replace(
        run,
        ranking=(*run.ranking, *(replace(row, **moved) for row in ranking)),
        guidance=(replace(run.guidance[0], backend="torch_xla", fix=None),),
    )
    (tmp_path / "run.json").write_bytes(encode_run(run))
    done = opcov("fix", POOL.op, "--backend", "torch_xla", "--run", tmp_path)
    assert done.returncode == 1
    assert "torch_xla/csrc/aten_xla_type.cpp" in done.stdout
    subprocess.run(["git", "apply"], input=done.stdout, text=True, cwd=tmp_path, check=True)
    (test,) = (tmp_path / "test").iterdir()
    assert "import torch_xla\n" in test.read_text()
    compile(test.read_text(), "test", "exec")

    done = opcov("fix", TIES.op, "--run", tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Change the model at net.py:9" in done.stderr
