"""`opcov gate --base` on a copy of torchax. One run takes many edits, each to another op."""

import json
import os
import subprocess
import sys

import pytest
from helpers import check, opcov, write_model

# The op, the kind of regression, and the edit.
FAULTS = [
    ("aten.expm1", "wrong", "ops/jaten.py", "res = jnp.expm1(input)", "res = _helped(input)"),
    ("aten.sinh", "wrong", "ops/jaten.py", "jnp.sinh(self)",
     "jax.lax.stop_gradient(jnp.sinh(self))"),
    ("aten.cosh", "host", "ops/jaten.py", "jnp.cosh(input)", "jnp.cosh(np.asarray(input))"),
    ("aten.atanh", "missing", "ops/jaten.py", "@op(torch.ops.aten.atanh)\n", ""),
    ("aten.dot", "grows", "ops/jaten.py", "jnp.dot(x, y)", "sum(x * y, (x[:0] @ y[:0]))"),
    ("aten.flatten", "wrong", "tensor.py", "self._elem, new_shape)", "self._elem.T, new_shape)"),
    ("aten.isclose", "wrong", "ops/jtorch.py", "jnp.isclose(input, other, rtol, atol, equal_nan)",
     "jnp.isclose(input, other, rtol, atol)"),
    # These need a size, a dtype or a rank that no sample has. The first names no number.
    ("aten.erf", "wrong", "ops/jaten.py", "jax.lax.erf(x)",
     "jax.lax.erf(x) + (x.size > jnp.iinfo('int16').max)"),
    ("aten.asinh", "wrong", "ops/jaten.py", "jnp.arcsinh(self)",
     "jnp.arcsinh(self) * (2 if self.shape[-1:] == (777,) else 1)"),
    ("aten.bitwise_not", "wrong", "ops/jaten.py", "return ~self",
     "return ~self if self.dtype != jnp.int16 else self"),
    ("aten.acosh", "wrong", "ops/jaten.py", "jnp.arccosh(self)",
     "jnp.arccosh(self.T if self.ndim > 6 else self)"),
]  # fmt: skip
ADDED = """
from torchax.ops.helper import _helped

@op(torch.ops.aten.tril_, is_jax_function=False)
def _new_tril_(x, diagonal=0):
  if x.ndim > 20:
    raise NotImplementedError
  return x.copy_(x.tril(abs(diagonal)))

@op(torch.ops.aten.sinc)
def _new_sinc(x):
  ask = lambda a: torch.sinc(torch.from_numpy(np.array(a))).numpy()
  return jax.pure_callback(ask, x, x)

def _never_called(x):
  return x
"""
ROUND_ = """
ops_registry.register_torch_dispatch_op(
  torch.ops.aten.round_,
  op_base.InplaceOp(torch.ops.aten.round),
  is_jax_function=False,
  is_view_op=True,
)
"""


def swap(package, file, old, new):
    source = (package / file).read_text()
    assert old in source
    (package / file).write_text(source.replace(old, new, 1))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_kind_of_bad_edit_fails_with_its_op_and_line(torchax_checkout):
    checkout, package = torchax_checkout, torchax_checkout / "src" / "torchax"
    package.parent.mkdir()
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (("mv", "torchax", "src"), (*identity, "commit", "-m", "Move")):
        subprocess.run(["git", *arguments], cwd=checkout, check=True, capture_output=True)
    for _, _, *edit in FAULTS:
        swap(package, *edit)
    helper = "import jax.numpy as jnp\n\ndef _helped(x):\n  return jnp.exp(x) - 1\n"
    (package / "ops" / "helper.py").write_text(helper)
    lowerings = package / "ops" / "jaten.py"
    lowerings.write_text(lowerings.read_text() + ADDED)
    before, env = snapshot(checkout), {"PYTHONPATH": str(package.parent)}

    done = opcov("gate", "--base", "HEAD", "--json", cwd=checkout, env=env)
    assert done.returncode == 1, done.stderr
    assert snapshot(checkout) == before
    found = json.loads(done.stdout)
    assert (found["format"], found["passed"], found["result"]) == (1, False, "failed")
    by_kind = {(each["op"], each["kind"]): each for each in found["regressions"]}
    assert by_kind.keys() >= {
        ("aten.tril_", "wrong"),
        ("aten.sinc", "pytorch"),
        *(fault[:2] for fault in FAULTS),
    }
    assert {op for op, _ in by_kind} == {"aten.tril_", "aten.sinc", *(fault[0] for fault in FAULTS)}

    def line(source):
        file, _, number = source.rpartition(":")
        return (checkout / file).read_text().splitlines()[int(number) - 1].strip()

    assert line(by_kind["aten.sinh", "wrong"]["source"]).startswith("return jax.lax.stop_gradient")
    assert by_kind["aten.sinh", "wrong"]["how"] == "gradient"
    assert by_kind["aten.cosh", "error"]["how"] == "compiled"
    # The first is the head of the function that lost its registration.
    untested = [line(each["source"]) for each in found["untested"]]
    assert untested == ["@op_base.promote_int_input", "def _never_called(x):"]
    script = os.path.join(
        found["out"],
        next(filter(None, (r["repro"] for r in by_kind.values() if r["kind"] == "wrong"))),
    )
    repro = subprocess.run(
        [sys.executable, "-B", script], env=os.environ | env, capture_output=True
    )
    assert repro.returncode == 1 and b"AssertionError" in repro.stderr


@pytest.mark.long
def test_a_fix_and_a_rewrite_pass(tmp_path, torchax_checkout):
    model = write_model(tmp_path, "rounds", "return (x * 3).round_()")
    check(tmp_path / "last", model, "--mode", "eager", "--no-whole-model", guides=True)
    package = torchax_checkout / "torchax"
    swap(package, "ops/jaten.py", "return jnp.arccos(self)", "return jnp.acos(self)")
    with (package / "ops" / "jaten.py").open("a") as file:
        file.write(ROUND_)
    done = opcov("gate", "--base", "HEAD", "--run", tmp_path / "last", cwd=torchax_checkout)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("The gate passes: this change fixes aten.round_, unblocks ")
    assert "Unblocked, in one mode or more: rounds, " in done.stdout
    assert "the change reaches aten.acos, aten.round_." in done.stdout
