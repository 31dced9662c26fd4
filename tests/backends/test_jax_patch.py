"""The one patch to JAX's private code changes no result, and can be kept out."""

import json
import os
import subprocess
import sys

import pytest

# It builds more programs than one context serves.
PROGRAM = """
import hashlib, json, sys
import jax, numpy as np
from jax._src.interpreters import mlir
import pytest

from opcov.backends.jax_speed import compile_overhead

jax.__version__ = sys.argv[1] or jax.__version__
original = mlir.make_ir_context
compile_overhead.lighten_compilation()
digest = hashlib.sha256()
for length in range(1, int(sys.argv[2])):
    x = np.linspace(-3, 3, 2 * length, dtype="float32").reshape(2, length)
    lowered = jax.jit(lambda x: jax.nn.softmax(x * length) @ jax.numpy.sort(x).T).lower(x)
    digest.update(lowered.as_text().encode())
    if length % 34 == 0:
        digest.update(np.asarray(lowered.compile()(x)).tobytes())
print(json.dumps([mlir.make_ir_context is not original, digest.hexdigest()]))
"""


def run(version="", programs=105, **variables):
    command = [sys.executable, "-c", PROGRAM, version, str(programs)]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


@pytest.mark.long
def test_programs_and_results_are_the_same_without_it():
    is_patched, digest = run()
    assert is_patched
    assert run(OPCOV_NO_JAX_PATCH="1") == [False, digest]


def test_it_steps_aside_on_an_unknown_version():
    assert run("99.0.0", programs=0)[0] is False
