"""A run.json with one key deleted or of another type."""

import copy
import json

import pytest
from helpers import ROOT, opcov

from opcov import OpcovError, Run
from opcov.formats.runfile import decode_run
from opcov.results.run_diff import differences

DOCUMENT = json.loads((ROOT / "tests" / "stored" / "run-1-shard.json").read_text())
DELETED = object()
# Their keys are data, which an error cannot name.
MAPPINGS = ("libraries", "versions", "verdicts", "settings")


def paths(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value[:1])
    for key, inner in items:
        yield from [(*path, key)] * isinstance(key, str)
        if isinstance(inner, dict | list):
            yield from paths(inner, (*path, key))


def damaged(path, value):
    document = parent = copy.deepcopy(DOCUMENT)
    for key in path[:-1]:
        parent = parent[key]
    if value is DELETED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return json.dumps(document).encode()


@pytest.mark.parametrize("value", [DELETED, [[7]]])
def test_each_key_is_named_or_not_needed(value):
    for path in paths(DOCUMENT):
        try:
            run = decode_run(damaged(path, value), "run.json")
        except OpcovError as error:
            names = [path[-1], *(key for key in path[-2:-1] if key in MAPPINGS)]
            assert any(name in str(error) for name in names), path
            assert len(str(error)) < 250
        else:
            assert value is DELETED, path
            assert list(differences(run, "torchax", run, "torchax")) == []
            assert "inception_pool" in repr(Run(run)) + Run(run).guide("inception_pool")


@pytest.mark.parametrize(
    "command",
    ["report --run .", "guide inception_pool --run .", "whatif x --run .", "diff . .", "merge ."],
)
def test_every_command_names_the_key(command, tmp_path):
    (tmp_path / "run.json").write_bytes(damaged(("models", 0, "blockers"), DELETED))
    done = opcov(*command.split(), cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "`blockers` - at `$.models[0]`" in done.stderr
