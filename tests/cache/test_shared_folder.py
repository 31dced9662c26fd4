"""Runs, containers and releases that share one cache folder do each other no harm."""

import os
import resource
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from opcov.cache import compiled_programs
from opcov.cache.store import Store
from opcov.formats.files import remove_tree, scratch_folder, write_atomically

HOLDER = """
import os, sys
from opcov.formats.files import scratch_folder

# As in another container, its id is no process's here.
os.getpid = lambda: 2**22 + 1
with scratch_folder() as folder:
    print(folder, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCOV_CACHE_DIR", str(tmp_path))


def has_row(key="key"):
    with closing(Store()) as store:
        return list(store.get([key])) == [(key, "", b"value")]


def add_row(key="key"):
    with closing(Store()) as store:
        store.put(key, "", b"value")


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_an_io_error_costs_no_verdict(capsys):
    add_row()
    with closing(Store()) as store, files_limited_to(1 << 16):
        store.put("large", "", bytes(1 << 20))
        store.put("large", "", bytes(1 << 20))
        assert len(list(store.get(["key", "large"]))) == 1
    assert capsys.readouterr().err.count("going on without adding to the cache") == 1
    assert has_row()


@pytest.mark.parametrize(
    ("pragma", "words"), [("max_page_count=1", "is full"), ("query_only=1", "readonly")]
)
def test_a_full_or_read_only_disk_costs_no_verdict(pragma, words, monkeypatch, capsys):
    def connect(*arguments, real=sqlite3.connect, **options):
        connection = real(*arguments, **options)
        connection.execute(f"PRAGMA {pragma}")
        return connection

    add_row()
    monkeypatch.setattr(sqlite3, "connect", connect)
    with closing(Store()) as store:
        store.put("large", "", bytes(1 << 20))
    assert words in capsys.readouterr().err
    assert has_row()


def test_damaged_pages_replace_the_file(tmp_path):
    add_row()
    file = tmp_path / "verdicts.sqlite"
    file.write_bytes(file.read_bytes()[:4096].ljust(file.stat().st_size, b"\xff"))
    add_row("new")
    assert has_row("new")


def test_a_file_leaves_wal_mode_once_its_older_user_has_gone(tmp_path):
    add_row()
    with closing(sqlite3.connect(tmp_path / "verdicts.sqlite")) as older:
        older.execute("PRAGMA journal_mode=WAL")
        older.execute("SELECT * FROM results").fetchall()
        add_row("meanwhile")
    assert has_row() and has_row("meanwhile")
    with closing(sqlite3.connect(tmp_path / "verdicts.sqlite")) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() != ("wal",)


def test_a_scratch_folder_lasts_exactly_as_long_as_its_run():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        folder = holder.stdout.readline().strip()
        with scratch_folder():
            assert os.path.isdir(folder)
        holder.kill()
    with scratch_folder():
        assert not os.path.exists(folder)


def test_runs_that_start_together_keep_their_folders():
    def survives(_):
        with scratch_folder() as folder, scratch_folder():
            return folder.is_dir()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(survives, range(200))) == {True}


def test_a_folder_without_a_lock_goes_only_when_old_and_from_this_machine(tmp_path):
    host = os.uname().nodename
    names = (f"{host}@4194305@recent", f"{host}@4194305@old", "elsewhere@1@old")
    for name in names:
        (tmp_path / "scratch" / name).mkdir(parents=True)
        if name.endswith("old"):
            os.utime(tmp_path / "scratch" / name, (0, 0))
    with scratch_folder():
        assert [(tmp_path / "scratch" / name).exists() for name in names] == [True, False, True]


def test_folders_that_admit_no_one_are_removed(tmp_path):
    if (pid := os.fork()) == 0:
        try:
            tmp_path.chmod(0o777)
            os.chdir(tmp_path)
            if os.getuid() == 0:
                os.setuid(65534)
            os.mkdir("outside", 0o500)
            os.makedirs("tree/work/work/inner")
            os.symlink("../outside", "tree/link")
            os.chmod("tree/work/work/inner", 0)
            os.chmod("tree/work/work", 0)
            remove_tree("tree")
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert os.listdir(tmp_path) == ["outside"]
    assert (tmp_path / "outside").stat().st_mode & 0o777 == 0o500


def test_writers_with_one_process_id_do_not_share_a_draft(tmp_path):
    contents = [bytes([number]) * 100_000 for number in range(100)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: write_atomically(tmp_path / "file", content), contents))
    assert (tmp_path / "file").read_bytes() in contents
    assert os.listdir(tmp_path) == ["file"]


def test_trimming_programs_leaves_another_runs_folder_and_newest_files(monkeypatch):
    (folder := compiled_programs.programs_folder() / "jax").mkdir()
    for age in range(6):
        (folder / str(age)).touch()
        os.utime(folder / str(age), (age, age))
    monkeypatch.setattr(compiled_programs, "_MOST_FILES", 5)
    compiled_programs.programs_folder()
    assert sorted(os.listdir(folder)) == ["3", "4", "5"]
