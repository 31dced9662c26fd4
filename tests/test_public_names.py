"""What a program written against the first release may use."""

import inspect
import pkgutil

import pytest
import typer

import opcov
from opcov.backends.base import Adapter
from opcov.cli.app import app
from opcov.tracers.target_kinds import KINDS

SHARED = "--mode --dtype --out --samples --workers --memory"
ON_A_BACKEND = f"{SHARED} --backend --x64 --import --cache --no-cache --scheduler --timeout"
TRACING = "--torchbench --torchbench-python --trace-timeout"
CHECKING = (
    f"{ON_A_BACKEND} {TRACING} --op --probe --matmul-precision --no-guides --full-size --shard"
)
FLAGS = {
    "check": f"{CHECKING} --json --no-whole-model --weights --xla-source --pretrained",
    "gate": f"{CHECKING} --baseline --update --against --allow-stale --markdown --junit",
    "coverage": f"{ON_A_BACKEND} --json",
    "trace": f"{SHARED} {TRACING} --pretrained",
    "report": "--run --weights --xla-source",
    "merge": "--out",
    **dict.fromkeys(("guide", "whatif"), "--run"),
    **dict.fromkeys(("diff", "backends", "models", "env"), ""),
}


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    assert set(FLAGS[command].split()) <= {f for p in parameters for f in p.opts + p.secondary_opts}


def test_functions_and_classes():
    keywords = "module args kwargs backend mode name x64 matmul_precision whole_model guides"
    keywords += " timeout dtype probe full_size cache"
    assert list(inspect.signature(opcov.check).parameters)[:15] == keywords.split()
    members = "load save guide what_if weighted models ops fallbacks cases latent"
    assert set(members.split()) <= set(dir(opcov.Run))
    assert {"start", "upload", "download", "owns", "running", "missing_op"} <= set(dir(Adapter))
    assert issubclass(opcov.OpcovError, Exception)


def test_what_a_kind_of_target_names_exists():
    names = {name for kind in KINDS.values() for name in (kind.loader, kind.tracer) if name}
    assert names
    assert all(callable(pkgutil.resolve_name(name)) for name in names)
