"""The verdict cache: its store, and the digests that say when a verdict is outdated."""

import importlib
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest

from opcov.backends.reachable_code import Reach
from opcov.backends.shared_code import SourceTree
from opcov.cache.store import Store
from opcov.cache.verdicts import Cache
from opcov.records.jobs import Code, Survey
from opcov.records.verdicts import Lowering, Verdict

CODE = Code("core", "whole", {"add": "1", "mul": "1"}, {"ops.py:10": "add#1"})
VERDICT = Verdict(
    "ok", lowerings=(Lowering("add", "aten.add", "ops.py:10"),), asked=("add", "absent")
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCOV_CACHE_DIR", str(tmp_path / "cache"))


def cache_for(key="key", **changes):
    return Cache(Store(), Survey(key, "build", replace(CODE, **changes)))


@pytest.mark.parametrize(
    ("changes", "is_reused"),
    [
        ({}, True),
        ({"entries": {"add": "1", "mul": "2"}}, True),
        ({"entries": {"add": "2", "mul": "1"}}, False),
        ({"entries": {"add": "1", "absent": "1"}}, False),
        ({"entries": {}}, False),
        ({"key": "other"}, False),
    ],
)
def test_a_verdict_lasts_while_what_it_asked_for_is_unchanged(changes, is_reused):
    cache_for().keep_verdict("case", VERDICT)
    assert cache_for(**changes).verdicts(["case"]) == ({"case": VERDICT} if is_reused else {})


def test_a_cached_verdict_follows_its_lowering_to_a_new_line():
    cache_for().keep_verdict("case", VERDICT)
    moved = cache_for(anchors={"ops.py:14": "add#1"}).verdicts(["case"])["case"]
    assert moved.lowerings[0].source == "ops.py:14"


def test_a_crash_is_not_kept():
    cache_for().keep_verdict("case", Verdict("crash", repeatable=False))
    assert cache_for().verdicts(["case"]) == {}


def test_a_damaged_file_is_rebuilt(tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "verdicts.sqlite").write_bytes(b"not a database" * 999)
    cache = cache_for()
    assert cache.verdicts(["case"]) == {}
    cache.keep_verdict("case", VERDICT)
    assert cache_for().verdicts(["case"]) == {"case": VERDICT}


def test_a_damaged_row_is_not_believed(tmp_path):
    store = Store()
    store.put("key", "depends", b"wrong")
    with sqlite3.connect(tmp_path / "cache" / "verdicts.sqlite") as connection:
        connection.execute("UPDATE results SET value = ?", (b"ok",))
    assert list(store.get(["key"])) == []


def test_the_size_is_bounded_and_the_newest_stay(tmp_path):
    store = Store(limit=1 << 20)
    for number in range(3000):
        store.put(str(number), "", bytes(1000))
    assert len(list(store.get(["0", "2999"]))) == 1
    store.close()
    assert (tmp_path / "cache" / "verdicts.sqlite").stat().st_size <= 1 << 20


def test_two_runs_share_one_store():
    def fill(prefix):
        store = Store()
        for number in range(200):
            store.put(f"{prefix}{number}", "", b"x")

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, "ab"))
    assert len(list(Store().get([f"{p}{n}" for p in "ab" for n in range(200)]))) == 400


SOURCE = """
import functools
TABLE = {}
LIMIT = 1
def op(name):
    return lambda function: TABLE.setdefault(name, function)
def helper(x):
    return x + 1
@functools.cache
def remembered():
    return behind()
def behind():
    return 2
@op("first")
def first(x):
    return helper(x) + abs(x) + later(x)
@op("second")
def second(x):
    return x * 3
def imported(x):
    return x * 5
@op("importing")
def importing(x):
    from .table import imported as alias
    return alias(x)
"""


def digests(folder, source, later="from package.ops import table"):
    """By entry of the table, and of the shared code. Nothing imports the file `later`."""
    (folder / "package" / "ops").mkdir(parents=True)
    for file, text in {"__init__": "", "ops/table": source, "ops/later": later}.items():
        (folder / "package" / f"{file}.py").write_text(text)
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [str(folder)]):
        table = importlib.import_module("package.ops.table").TABLE
        reach = Reach(str(folder), ["package"], [table])
        found = {name: reach.of(function) for name, function in table.items()}
        shared = SourceTree(sys.modules["package"], "ops").shared_code(reach)
    return {name: each[0] for name, each in found.items()} | {"core": shared.digest}


@pytest.mark.parametrize(
    ("source", "changed"),
    [
        ("# A remark.\n\n" + SOURCE, set()),
        (SOURCE.replace("x * 3", "x * 4"), {"second"}),
        (SOURCE.replace("x + 1", "x + 2"), {"first"}),
        (SOURCE + "def later(x):\n    return x", {"first"}),
        (SOURCE + "@op('third')\ndef third(x):\n    return x", {"third"}),
        (SOURCE.replace('@op("second")\n', ""), {"second"}),
        (SOURCE.replace("LIMIT = 1", "LIMIT = 2"), {"core"}),
        (SOURCE.replace("return 2", "return 3"), {"core"}),
        (SOURCE + "def abs(x):\n    return x", {"first"}),
        (SOURCE.replace("def second(x)", "def second(x, /)"), {"second"}),
        (SOURCE.replace("x * 5", "x * 6"), {"importing"}),
        (SOURCE + "@op('second')\ndef hidden(x):\n    return x", set()),
        (SOURCE + "def find(name):\n    return globals()[name]", {"core"}),
    ],
)
def test_an_edit_outdates_what_can_reach_it(tmp_path, source, changed):
    before, after = digests(tmp_path / "before", SOURCE), digests(tmp_path / "after", source)
    assert {key for key in before | after if before.get(key) != after.get(key)} == changed


def test_a_helper_of_code_that_is_not_imported_yet_is_shared(tmp_path):
    later = "from package.ops import table\ndef late(x):\n    return table.helper(x)"
    before = digests(tmp_path / "before", SOURCE, later)
    after = digests(tmp_path / "after", SOURCE.replace("x + 1", "x + 2"), later)
    assert {key for key in before if before[key] != after[key]} == {"first", "core"}
