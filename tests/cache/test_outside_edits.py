"""No verdict outlives an edit to a library, and none is reused under a patch from outside."""

import importlib.util
import os
import py_compile
import shutil
import site
import time
from contextlib import closing
from pathlib import Path

import pytest
from helpers import opcov, write_model

from opcov.backends import interpreter_startup, package_digests
from opcov.backends.base import Adapter
from opcov.cache.store import Store
from opcov.cache.traces import KeptTraces
from opcov.cache.verdicts import Cache
from opcov.records.backends import Settings
from opcov.records.jobs import Code, Later, Survey
from opcov.records.options import Scope
from opcov.records.verdicts import Verdict
from opcov.tracers.messages import Target
from opcov.worker.cache_key import survey
from opcov.worker.loaded_packages import Loads

PATCH = """
import pathlib
if pathlib.Path(__file__).with_name("switch").exists():
    import jax.numpy
    jax.numpy.tanh = jax.numpy.sinh
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCOV_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setattr(package_digests, "_ROUNDING_NS", 0)
    (root := tmp_path / "site" / "library").mkdir(parents=True)
    for name in ("__init__.py", "lazy.py", "native.so"):
        (root / name).write_text("a = 1")
    return root


def edit_unseen(file, old="1", new="2"):
    """Keep the file's size and its time of modification."""
    before, text = file.stat(), file.read_text()
    assert old in text and len(old) == len(new)
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_text(text.replace(old, new))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.long
def test_torchax_after_edits_to_jax_and_under_patches(tmp_path):
    model = write_model(tmp_path, "model", "return x.tanh()")
    assert opcov("trace", model, "--mode", "eager", "--out", tmp_path / "traces").returncode == 0
    (folder := tmp_path / "site").mkdir()

    def run():
        options = ("--mode", "eager", "--no-guides", "--out", tmp_path / "out")
        done = opcov("check", tmp_path / "traces", *options, env={"PYTHONPATH": str(folder)})
        assert done.returncode == 0, done.stderr
        reasons = [line for line in done.stderr.splitlines() if "without the cache" in line]
        return "1 ok" in done.stdout, "from the cache" in done.stdout, *reasons

    assert run() == (True, False)
    (installed,) = package_digests.locate("jax")
    for part in (Path(installed), *Path(installed).parent.glob("jax-*.dist-info")):
        shutil.copytree(part, folder / part.name)
    assert run() == (True, True)

    (folder / "switch").touch()
    (patch := folder / "sitecustomize.py").write_text(PATCH)
    is_ok, is_cached, reason = run()
    assert (is_ok, is_cached) == (False, False) and str(patch) in reason
    patch.unlink()

    source = folder / "jax" / "_src" / "numpy" / "ufuncs.py"
    edit_unseen(source, "lax.tanh(", "lax.sinh(")
    Path(importlib.util.cache_from_source(source)).unlink(missing_ok=True)
    assert run() == (False, False)
    # The edited JAX was not handed the programs that the other had compiled.
    assert len(list((tmp_path / "cache" / "programs").glob("*/*"))) == 2


def test_an_imported_module_turns_the_cache_off():
    def doubt(*imports):
        adapter = Adapter("device:cpu", Settings(imports=imports))
        adapter.start()
        return survey(adapter, adapter.code()).doubt

    assert doubt() is None
    assert "--import numpy" in doubt("numpy")


def test_a_variable_that_an_edit_reads_counts(package, tmp_path, monkeypatch):
    (package / "lazy.py").write_text("import os\nif os.environ.get('TRY_NEW_TANH'): ...")
    monkeypatch.setenv("TRY_NEW_TANH", "1")
    for _ in ("read", "remembered"):
        found = package_digests.read(str(package), str(tmp_path / "memory"))
        assert set(interpreter_startup.variables([found])) - set(
            interpreter_startup.variables()
        ) == {("TRY_NEW_TANH", "1")}


@pytest.mark.parametrize("name", ["lazy.py", "native.so"])
def test_a_remembered_digest_does_not_hide_an_edit(package, tmp_path, name):
    memory = tmp_path / "memory"
    before = package_digests.read(str(package), str(memory)).digest
    assert len(list(memory.iterdir())) == 1
    edit_unseen(package / name)
    assert package_digests.read(str(package), str(memory)).digest != before
    edit_unseen(package / name, "2", "1")
    assert package_digests.read(str(package), str(memory)).digest == before


def test_bytecode_that_python_runs_in_place_of_an_edit_counts(package):
    mode = py_compile.PycInvalidationMode.TIMESTAMP
    plain = package_digests.read(str(package)).digest
    bytecode = py_compile.compile(package / "lazy.py", invalidation_mode=mode)
    os.utime(bytecode, (0, 0))
    assert package_digests.read(str(package)).digest == plain
    edit_unseen(package / "lazy.py")
    hidden = package_digests.read(str(package))
    os.unlink(bytecode)
    assert hidden.stale_bytecode and hidden.digest != package_digests.read(str(package)).digest


def cache_after_loading(*roots, **fields):
    later = Later(fields.pop("started_ns", time.time_ns()), roots=set(map(str, roots)), **fields)
    return Cache(Store(), Survey("key", "build", Code("", ""), later=later))


def test_a_result_rests_on_the_packages_that_were_loaded_by_then(package):
    cache_after_loading().keep_verdict("before", Verdict("ok"))
    cache_after_loading(package).keep_verdict("after", Verdict("ok"))
    cache_after_loading(package).keep("guide", "text")
    assert set(cache_after_loading().verdicts(["before", "after"])) == {"before", "after"}
    assert cache_after_loading().recall("guide", str) == "text"
    assert set(cache_after_loading(is_remote=True).verdicts(["before", "after"])) == {"before"}
    edit_unseen(package / "lazy.py")
    assert set(cache_after_loading().verdicts(["before", "after"])) == {"before"}
    assert cache_after_loading().recall("guide", str) is None


@pytest.mark.parametrize("fields", [{"started_ns": 0}, {"is_in_doubt": True}])
def test_nothing_is_kept_once_a_package_has_changed_under_the_run(package, fields):
    cache_after_loading(package, **fields).keep_verdict("case", Verdict("ok"))
    assert cache_after_loading().verdicts(["case"]) == {}


def test_a_worker_reports_a_late_import_and_a_late_edit(package, monkeypatch):
    monkeypatch.syspath_prepend(package.parent)
    loads = Loads()
    assert any("libc" in os.path.basename(root) for root in loads.take().roots)
    importlib.import_module("library")
    assert loads.take().roots == (str(package),)
    monkeypatch.setenv("OPCOV_STARTED", "0")
    importlib.import_module("library.lazy")
    assert "lazy.py changed" in loads.take().doubt


def test_a_kept_trace_rests_on_what_its_library_requires(package, monkeypatch):
    for name, requires in (("timm", "Requires-Dist: Library>=1"), ("library", "")):
        (info := package.parent / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n{requires}")
        (info / "RECORD").write_text(f"{name}/__init__.py,,")
    (package.parent / "timm").mkdir()
    (package.parent / "timm" / "__init__.py").touch()
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(package_digests, "locate", lambda name: [])

    def key():
        with closing(KeptTraces(Scope(), 1 << 30)) as kept:
            return kept.key(Target("timm:tiny", "timm", "tiny"))

    before = key()
    assert before and key() == before
    edit_unseen(package / "lazy.py")
    assert key() not in (None, before)
    monkeypatch.setenv("LD_PRELOAD", "/lib/patch.so")
    assert key() is None


@pytest.mark.parametrize(
    ("name", "line", "module", "is_installed", "is_patch"),
    [
        ("folders", "/some/folder", "", False, False),
        ("__editable__.torchax-1", "import library", "MAPPING = 'torchax'", True, False),
        ("coverage", "import library", "import os", True, False),
        ("mine", "import library", "import os", False, True),
        ("hook", "import library", "if flag: import jax", True, True),
        ("inline", "import os; os.getenv('A') and __import__('torch')", "", True, True),
    ],
)
def test_which_path_files_may_patch(
    package, monkeypatch, name, line, module, is_installed, is_patch
):
    (hook := package.parent / f"{name}.pth").write_text(line)
    (package / "__init__.py").write_text(module)
    (info := package.parent / "library-1.dist-info").mkdir()
    (info / "RECORD").write_text(f"{hook.name},," * is_installed)
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(package.parent)])
    monkeypatch.setattr(
        package_digests, "locate", lambda name: [str(package)] * (name == "library")
    )
    assert interpreter_startup.patches() == [str(hook)] * is_patch


def test_a_preloaded_library_is_a_patch_unless_it_is_an_allocator(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "/usr/lib/libtcmalloc.so.4:/opt/fast_tanh.so")
    assert interpreter_startup.patches() == ["/opt/fast_tanh.so"]
