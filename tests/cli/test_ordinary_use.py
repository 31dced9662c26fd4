"""What shells, pipes and file systems do to a command."""

import json
import os
import subprocess
import zipfile

import pytest
from helpers import COMMAND, ROOT, opcov, write_model

CPU = ("--backend", "device:cpu", "--mode", "eager", "--no-guides")
TRACE = ROOT / "tests" / "stored" / "trace-2.json"


def test_odd_and_bad_targets_cost_nothing_and_leave_nothing(tmp_path):
    odd = write_model(tmp_path, os.fsdecode(b"caf\xe9"), "return x.sin()")
    raises = write_model(tmp_path, "raises", "raise ValueError('a\\0b\\x1b[31m')")
    own = write_model(
        tmp_path, "own", "assert not torch.overrides.has_torch_function((x,))\nreturn x"
    )
    deep = TRACE.read_text().replace('"args":[', '"args":[' + "[" * 300 + "]" * 300 + ",", 1)
    (tmp_path / "deep.json").write_text(deep)
    (temporary := tmp_path / "tmp").mkdir()
    targets = (odd, raises, own, "deep.json", TRACE)
    done = opcov(
        "check", *targets, *CPU, "--no-whole-model", cwd=tmp_path, env={"TMPDIR": str(temporary)}
    )

    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("opcov: deep.json has an argument nested")
    rows = json.loads((tmp_path / "opcov-out" / "run.json").read_text())["models"]
    assert [row["status"] for row in rows] == ["ready", *["untraced"] * 3, "ready"]
    assert rows[1]["reason"].startswith("the model fails on the CPU")
    assert "a fault in opcov" in rows[2]["reason"]
    assert "a\\x00b\\x1b[31m" in (tmp_path / "opcov-out" / "models.csv").read_text()
    assert list(temporary.iterdir()) == []


def test_a_closed_pipe_loses_no_file_and_changes_no_status(tmp_path):
    gate = [*COMMAND, "gate", "--baseline", "baseline"]
    for more in ([TRACE, *CPU, "--update"], ["--markdown", "gate.md", "--junit", "gate.xml"]):
        reader, writer = os.pipe()
        os.close(reader)
        done = subprocess.run([*gate, *more], cwd=tmp_path, stdout=writer, stderr=writer)
        os.close(writer)
        assert done.returncode == 0
    assert "passes" in (tmp_path / "gate.md").read_text()
    assert (tmp_path / "gate.xml").exists()


@pytest.mark.long
def test_a_command_under_another_launcher_knows_the_backend(tmp_path):
    for launcher, body in (
        ("/usr/bin/opcov", "return x.sin()"),
        ("/usr/bin/timeout", "return x.cos()"),
    ):
        model = write_model(tmp_path, "model", body)
        done = opcov(
            "check", model, *CPU[2:], "--no-whole-model", cwd=tmp_path, env={"_": launcher}
        )
        assert done.returncode == 0, done.stderr


def test_a_program_that_does_not_load_gives_the_cause(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
        archive.writestr("model/other", "")
    done = opcov("check", "model.pt2", *CPU, cwd=tmp_path)
    assert done.returncode == 2
    assert "deserializing:" in done.stderr and "warnings above" not in done.stderr


def test_models_by_glob():
    assert opcov("models", "starter:*t").stdout.split() == [
        "starter:bert",
        "starter:diffusion_unet",
        "starter:vit",
    ]
    assert "Did you mean 'starter:bert'" in opcov("models", "starter:brt").stderr
