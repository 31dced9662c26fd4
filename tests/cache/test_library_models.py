"""A library's model is traced and run whole once, until something behind it changes."""

import pytest
from helpers import check

LIBRARY = """
import pathlib, types, torch

def is_model(name):
    return True

def create_model(name, pretrained):
    with pathlib.Path(__file__).parent.parent.joinpath("built").open("a") as log:
        log.write("x")
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.{}())
    module.pretrained_cfg = dict(input_size=(4,))
    return module
"""


@pytest.mark.long
def test_only_a_change_that_a_model_meets_runs_it_again(tmp_path, torchax_checkout):
    library, log = tmp_path / "libraries" / "timm" / "__init__.py", tmp_path / "libraries" / "built"
    library.parent.mkdir(parents=True)
    lowerings = torchax_checkout / "torchax" / "ops" / "jaten.py"

    def run():
        log.write_text("")
        env = {"PYTHONPATH": f"{torchax_checkout}:{library.parent.parent}"}
        (row,) = check(tmp_path / "out", "timm:tiny", "--mode", "eager", env=env)["models"]
        return row["status"], row["evidence"], bool(log.read_text())

    def edit(old, new):
        assert old in lowerings.read_text()
        lowerings.write_text(lowerings.read_text().replace(old, new))

    library.write_text(LIBRARY.format("Tanh"))
    assert run() == ("ready", "live", True)
    edit("jnp.sinh(", "2 * jnp.sinh(")
    assert run() == ("ready", "live", False)
    edit("jnp.tanh(", "2 * jnp.tanh(")
    assert run() == ("blocked", "live", True)
    library.write_text(LIBRARY.format("ReLU"))
    assert run() == ("ready", "live", True)
