"""Knowing a backend again without starting it."""

import os
import shutil
import sys
from contextlib import closing
from dataclasses import replace

import pytest
from helpers import ROOT

from opcov.cache import backend_description
from opcov.cache.backend_description import Memo
from opcov.errors import OpcovError
from opcov.records.backends import BackendInfo
from opcov.records.jobs import Code, Survey, TableJob
from opcov.records.options import Scope
from opcov.runtime.environments import resolve_backend
from opcov.runtime.local_workers import LocalWorkers
from opcov.runtime.resources import Resources

SPEC = (sys.executable, "module:Adapter", Scope())
INFO = BackendInfo("name", "1", "folder", None, sys.executable, "cpu", {}, {})


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCOV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(backend_description, "_ROUNDING_NS", 0)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "package").mkdir()
    (file := tmp_path / "package" / "ops.py").write_text("a = 1")
    # Far enough back for the kernel's coarse clock, whatever the tests do next.
    while file.stat().st_ctime_ns >= (tmp_path.touch() or tmp_path.stat().st_ctime_ns):
        pass
    return file


def survey_of(file):
    return Survey("key", "build", Code("core", "whole"), (bytes(file), bytes(file.parent)))


def edit_keeping_size_and_time(file):
    before = file.stat()
    file.write_text("a = 2")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        edit_keeping_size_and_time,
        lambda file: file.with_name("more.py").touch(),
        lambda file: shutil.rmtree(file.parent),
    ],
)
def test_any_touch_of_the_backend_ends_it(source, change):
    Memo(*SPEC).keep(INFO, survey_of(source))
    assert Memo(*SPEC).recall() == (INFO, survey_of(source))
    change(source)
    assert Memo(*SPEC).recall() is None


def test_another_environment_or_no_cache_finds_nothing(source, monkeypatch):
    Memo(*SPEC).keep(INFO, survey_of(source))
    assert Memo(*SPEC, is_on=False).recall() is None
    monkeypatch.setenv("PYTHONPATH", "elsewhere")
    assert Memo(*SPEC).recall() is None


@pytest.mark.parametrize("fields", [{"platform": "tpu"}, {"commit": "abc"}, {"python": "other"}])
def test_what_files_do_not_show_is_never_assumed(source, fields):
    Memo(*SPEC).keep(replace(INFO, **fields), survey_of(source))
    assert Memo(*SPEC).recall() is None


@pytest.mark.long
def test_a_real_backend_is_kept_and_checked_before_any_job(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (scratch := tmp_path / "scratch").mkdir()
    spec = resolve_backend("torchax")
    with closing(LocalWorkers(spec, Scope(), Resources(), scratch)) as workers:
        info, survey = workers.describe(), workers.survey()
    assert bytes(ROOT / "opcov" / "worker" / "judge" / "rules.py") in survey.paths
    assert any(path.endswith(b"torchax/ops/jaten.py") for path in survey.paths)
    assert not any(path.startswith(bytes(scratch)) for path in survey.paths)

    Memo(spec.python, f"{spec.adapter} {spec.name}", Scope()).keep(
        info, replace(survey, key="outdated", paths=())
    )
    with closing(LocalWorkers(spec, Scope(), Resources(), scratch)) as workers:
        assert workers.survey().key == "outdated"
        with pytest.raises(OpcovError, match="changed while it started"):
            workers.run([[TableJob(())]])
