"""Files past a limit, and seeded mutants of valid ones: a refusal or a faithful reading."""

import json
import lzma
import random

import pytest
from helpers import ROOT

from opcov import OpcovError
from opcov.formats.baseline import read_baseline, write_baseline
from opcov.formats.runfile import encode_run, read_run
from opcov.formats.tracefile import read_trace, write_trace
from opcov.formats.weights import read_weights

STORED = ROOT / "tests" / "stored"
TRACE = (STORED / "trace-2.json").read_bytes()
MODELS = ["alpha", "beta", "gamma"]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            lambda t: t.replace(b'"args":[', b'"args":[' + b"[" * 300 + b"]" * 300 + b",", 1),
            "nested",
        ),
        (lambda t: t.replace(b'"shape":[', b'"shape":[' + b"2," * 10**6, 1), "dims"),
        (lambda t: t.replace(b'"args":[', b'"args":[' + b"[]," * (16 * 10**6), 1), "values"),
        (lambda t: t.replace(b'"outputs"', b'"output"', 1), "unknown field `output`"),
        (lambda t: t.replace(b'"eager"', b'"eagre"', 1), "no mode 'eagre'"),
    ],
)
def test_a_trace_past_a_limit_gets_a_short_refusal(tmp_path, damage, words):
    (path := tmp_path / "trace.json.xz").write_bytes(lzma.compress(damage(TRACE), preset=0))
    with pytest.raises(OpcovError, match=words) as refusal:
        read_trace(path)
    assert len(str(refusal.value)) < 400


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Model,Weights\nalpha,2\nbeta,\nTotal,2\n", {"alpha": 2, "beta": 1}),
        ("alpha,2\nmodel,weight\nbeta,3\n", {"alpha": 2, "beta": 3}),
        ("alpah,2\nmodel,weight\nbeta,3\n", "no model 'alpah'"),
        ('model,weight,note\nalpha,2,"open\nbeta,3,\n', "quote"),
        ('model,weight,note\nalpha,2,"open\nbeta,3,x"\n', "quote"),
        ("alpha,1\n" * 200_000, "limit"),
    ],
    ids=range(6),
)
def test_weights_lose_no_row(tmp_path, text, expected):
    (path := tmp_path / "weights.csv").write_text(text)
    if isinstance(expected, str):
        with pytest.raises(OpcovError, match=expected):
            read_weights(path, MODELS)
    else:
        assert read_weights(path, MODELS) == expected


@pytest.mark.parametrize("line", ["option x64 false", "option probe off", "option colour blue"])
def test_a_baseline_option_is_never_read_as_its_opposite(tmp_path, line):
    text = (STORED / "format-1.baseline").read_text().replace("modes eager", f"modes eager\n{line}")
    (tmp_path / "baseline").write_text(text)
    with pytest.raises(OpcovError, match="line 8 is not understood"):
        read_baseline(tmp_path / "baseline")


def mutants(content, path, read):
    """Each mutant that is not refused, with what was read of it."""
    generator, accepted = random.Random(0), 0
    for _ in range(600):
        at, length = generator.randrange(len(content)), generator.choice([0, 1, 1, 1, 9])
        piece = generator.choice(
            [b"", b"0", b"9", b"x", b",", b'"', b"[", b"-", b" ", b"\n", b"\xff"]
        )
        path.write_bytes(mutant := content[:at] + piece + content[at + length :])
        try:
            found = read(path)
        except OpcovError as error:
            assert len(str(error)) < 500
        else:
            accepted += 1
            yield mutant, found
    assert 0 < accepted < 600


def says_the_same(written, given, may_lack):
    """Whether all that was given is written back. `may_lack(key, value)` allows a gap."""
    if isinstance(given, dict):
        return all(
            says_the_same(written[key], value, may_lack) if key in written else may_lack(key, value)
            for key, value in given.items()
        )
    if isinstance(given, list):
        pairs = zip(written, given, strict=True)
        return all(says_the_same(*pair, may_lack) for pair in pairs)
    return written == given


def test_mutants_of_a_trace(tmp_path):
    for mutant, trace in mutants(TRACE, tmp_path / "trace.json", read_trace):
        write_trace(trace, tmp_path / "again.json")
        written = json.loads((tmp_path / "again.json").read_text())
        given = json.loads(mutant) | {"format": 2}
        assert says_the_same(written, given, lambda _, value: not value or value == 1)


def test_mutants_of_a_run(tmp_path):
    content = (STORED / "run-1-shard.json").read_bytes()
    for mutant, run in mutants(content, tmp_path / "run.json", read_run):
        # A later release may add keys, so one that the original lacks is passed over.
        given = json.loads(mutant.decode(errors="replace"))
        is_new = lambda key, _: f'"{key}":'.encode() not in content  # noqa: E731
        assert says_the_same(json.loads(encode_run(run)), given, is_new)


def test_mutants_of_a_baseline(tmp_path):
    content = (STORED / "format-1.baseline").read_bytes()
    for mutant, baseline in mutants(content, tmp_path / "baseline", read_baseline):
        write_baseline(baseline, tmp_path / "again")
        assert read_baseline(tmp_path / "again") == baseline
        assert len(baseline.entries) == sum(
            line.split()[:1] == [b"known"] for line in mutant.splitlines()
        )


def test_mutants_of_weights(tmp_path):
    content = b"model,weight\nalpha,20\nbeta,0.5\ngamma,3\n"
    for mutant, weights in mutants(content, tmp_path / "w.csv", lambda p: read_weights(p, MODELS)):
        assert weights.keys() == {name for name in MODELS if name.encode() in mutant}
