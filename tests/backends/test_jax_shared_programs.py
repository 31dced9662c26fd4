"""Programs that are not compiled for their shapes give the bits of those that are."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from opcov.backends import package_digests


def run(*arguments, **variables):
    command = [sys.executable, Path(__file__).with_name("jax_programs.py"), *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_bits_are_the_same_and_a_new_shape_compiles_little(dtype):
    # The second takes several calls of a shared program.
    found, (_, compiled) = run(dtype, "37", "2003")
    expected, (_, compiled_without) = run(dtype, "37", "2003", OPCOV_NO_JAX_PATCH="1")
    assert [name for name in expected if found[name] != expected[name]] == []
    assert 0 < compiled < compiled_without / 4


def test_an_edited_package_is_not_as_shipped(tmp_path, monkeypatch):
    assert package_digests.is_as_shipped(pytest)
    file = tmp_path / "compiler/__init__.py"
    file.parent.mkdir()
    file.write_text("edited = True\n")
    monkeypatch.setattr("site.getsitepackages", lambda: [str(tmp_path)])
    assert package_digests.is_installed(str(file.parent))
    assert not package_digests.is_as_shipped(SimpleNamespace(__file__=str(file)))
