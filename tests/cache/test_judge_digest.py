"""A verdict must not outlive an edit to the code that gave it."""

import shutil
from pathlib import Path

from helpers import ROOT

import opcov
from opcov.backends.base import Adapter
from opcov.cache.store import Store
from opcov.cache.verdicts import Cache
from opcov.records.backends import Settings
from opcov.records.jobs import Code
from opcov.records.verdicts import Verdict
from opcov.worker.survey import survey


def test_an_edit_to_any_file_of_the_judge_empties_the_cache(tmp_path, monkeypatch):
    ignored = shutil.ignore_patterns("__pycache__", "tracers")
    copy = Path(shutil.copytree(ROOT / "opcov", tmp_path / "opcov", ignore=ignored))
    (deep := copy / "worker" / "judge" / "new" / "deeper" / "rule.py").parent.mkdir(parents=True)
    deep.touch()
    monkeypatch.setattr(opcov, "__file__", str(copy / "__init__.py"))
    monkeypatch.setattr("importlib.metadata.distributions", list)
    monkeypatch.setattr("opcov.worker.survey._paths", tuple)
    adapter = Adapter("device:cpu", Settings())
    adapter.start()
    # Listing all of torch's files for each edit would take a minute.
    adapter.package = shutil

    def is_kept_after_editing(file):
        Cache(Store(), survey(adapter, Code("", ""))).keep_verdict("case", Verdict("ok"))
        file.write_bytes(file.read_bytes() + b"\n")
        return bool(Cache(Store(), survey(adapter, Code("", ""))).verdicts(["case"]))

    folders = ("worker", "calls", "backends", "records", "checking", "cache")
    judge = [file for name in folders for file in (copy / name).rglob("*.*")]
    assert deep in judge
    assert list(filter(is_kept_after_editing, judge)) == []
    assert is_kept_after_editing(copy / "reports" / "terminal.py")
