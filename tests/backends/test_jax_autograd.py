"""The workaround's `backward()` on torchax gives the CPU's gradients."""

import subprocess
import sys

PROGRAM = """
import copy, torch, torchax
from opcov.backends.jax_autograd import enable_backward

def loss(model, x):
    hidden = model(x)
    written = torch.zeros(2, 3, device=x.device)
    written[:, 1] = hidden[:, 0]
    written[0].add_(hidden[1])
    hidden += 1
    return (written * hidden).flatten().max(-1).values + hidden[0].detach().sum() * hidden[0, 0]

enable_backward(torchax)
model, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
moved = copy.deepcopy(model)
for _ in range(2):
    loss(model, x).backward()
    with torchax.default_env():
        loss(moved.to("jax"), x.to("jax")).backward()
        found = [weight.grad.to("cpu") for weight in moved.parameters()]
torch.testing.assert_close(found, [weight.grad for weight in model.parameters()])
"""


def test_gradients_pass_overrides_writes_and_slices_and_accumulate():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
