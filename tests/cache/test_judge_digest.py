"""A verdict must not outlive an edit to the code that gave it."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT

import opcov
from opcov.worker.source_digests import judge


@pytest.mark.long
def test_an_edit_to_any_file_of_the_judge_changes_its_digest(tmp_path, monkeypatch):
    ignored = shutil.ignore_patterns("__pycache__", "*.gz", "*.xz")
    copy = Path(shutil.copytree(ROOT / "opcov", tmp_path / "opcov", ignore=ignored))
    (deep := copy / "worker" / "judge" / "new" / "deeper" / "rule.py").parent.mkdir(parents=True)
    deep.touch()
    monkeypatch.setattr(opcov, "__file__", str(copy / "__init__.py"))

    def is_same_after_editing(file):
        before = judge().digest
        file.write_bytes(file.read_bytes() + b"\n")
        return judge().digest == before

    folders = ("worker", "calls", "backends", "records", "checking", "cache", "tracers")
    files = [file for name in folders for file in (copy / name).rglob("*.py")]
    assert deep in files
    assert list(filter(is_same_after_editing, files)) == []
    assert is_same_after_editing(copy / "reports" / "terminal.py")
