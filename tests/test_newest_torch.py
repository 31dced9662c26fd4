"""Three models in every mode on the CPU. `make test-newest` runs this on the newest torch."""

import pytest
from helpers import CASES, check

from opcov.records.modes import MODES

MODELS = ("plain_convnet", "causal_attention", "straight_through_rounder")


@pytest.mark.long
def test_the_control_passes_in_every_mode(tmp_path):
    files = (CASES / f"{name}.py" for name in MODELS)
    run = check(tmp_path, *files, "--backend", "device:cpu", "--mode", ",".join(MODES))
    found = {(row["model"], row["mode"]): row["reason"] or row["status"] for row in run["models"]}
    assert found == {(model, mode): "ready" for model in MODELS for mode in MODES}
