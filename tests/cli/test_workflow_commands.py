"""Nothing that a user names or raises may act as one of GitHub's workflow commands."""

import json
import subprocess
import sys

from helpers import ROOT, opcov
from hypothesis import given
from hypothesis import strategies as st

from opcov.cli.streams import _Guarded

ANNOTATING = """
import sys
from pathlib import Path
from opcov.cli.streams import guard_streams
from opcov.reports.gate_output import Mark, Output, Places, deliver
guard_streams()
marks = (Mark("a.py:1", "title", "text"),)
deliver(Output("  ::error::boom", "", "", b"", {}, marks), Places(Path(sys.argv[1])))
"""


def commands(text):
    lines = text.replace("\r", "\n").split("\n")
    return [line for line in lines if line.lstrip().startswith("::") or "##[" in line]


def test_no_models_name_is_a_command(tmp_path):
    names = ["::error::boom", "  ::add-mask::x", "a ##[error]boom"]
    trace = json.loads((ROOT / "tests/stored/trace-2.json").read_text())
    (tmp_path / "traces").mkdir()
    for number, name in enumerate(names):
        (tmp_path / f"traces/{number}.json").write_text(json.dumps(trace | {"model": name}))
    checked = opcov(
        "check",
        "traces",
        "--backend",
        "device:cpu",
        "--mode",
        "eager",
        "--no-guides",
        "--json",
        cwd=tmp_path,
    )
    assert [row["model"] for row in json.loads(checked.stdout)["traces"]] == names
    table, error = opcov("report", cwd=tmp_path), opcov("check", "##[error].py", cwd=tmp_path)
    assert "error::boom" in table.stdout and "error].py" in error.stderr
    assert not any(commands(done.stdout + done.stderr) for done in (checked, table, error))


@given(st.lists(st.text(":#[ \t\n\r\xa0a")))
def test_no_way_of_splitting_the_writes_lets_a_command_through(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "stream"
    with _Guarded(path, "w") as stream:
        for piece in pieces:
            stream.write(piece.encode())
    written = path.read_bytes().decode()
    assert not commands(written)
    assert written.replace("\\u003a", ":").replace("\\u005b", "[") == "".join(pieces)


def test_the_gates_own_annotations_are_commands(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    printed = subprocess.check_output([sys.executable, "-c", ANNOTATING, tmp_path], text=True)
    assert commands(printed) == ["::error file=a.py,line=1,endLine=1,title=title::text"]
