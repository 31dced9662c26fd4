"""Small programs that try what people write between the calls, and how they train.

Each is the rest of an `__init__` that has made `self.fc = nn.Linear(8, 8)`, and the body of a
`forward` that takes a 4x8 `x`. They are model-written, and have no expected results.
"""

import textwrap
from pathlib import Path

_HEAD = """\
import collections, copy, dataclasses, math, random, threading
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

Pair = collections.namedtuple("Pair", "a b")

@dataclasses.dataclass
class Out:
    logits: torch.Tensor

class Through(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, g: g)

class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()
    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        s = x.sigmoid()
        return g * (s + x * s * (1 - s))
"""
_CUSTOM = """
@torch.library.custom_op("idioms::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    return {}
shift.register_fake(torch.empty_like)
"""
_TIE = "self.out = nn.Linear(8, 8); self.out.weight = self.fc.weight"
_COUNT = "self.register_buffer('n', torch.zeros(()))"
_HOOK = "self.fc.register_"
_STEP = (
    "for p in self.parameters():\n    p.grad = torch.ones_like(p) * x.mean()\n{}\n"
    "torch.optim.{}(self.parameters(), lr=0.1{}).step()\nreturn self.fc(x)"
)

# By the mode that each is about: its name, then `__init__`, `forward` and any more of the file.
IDIOMS = {
    "eager": {
        "tensor_attribute": ("self.s = torch.rand(8)", "return self.fc(x) * self.s"),
        "scalar_attribute": ("self.s = torch.tensor(2.0)", "return self.fc(x) * self.s"),
        "attribute_moved": ("self.s = torch.rand(8)", "return self.fc(x) * self.s.to(x.device)"),
        "layers_in_a_list": ("self.ls = [nn.Linear(8, 8)]", "return self.ls[0](self.fc(x))"),
        "closure": ("self.f = lambda h: self.fc(h) * 2", "return self.f(x)"),
        "tied_read_only": (_TIE, "return self.out(self.fc(x))"),
        "is_cuda": ("", "h = self.fc(x)\nreturn h * 2 if h.is_cuda else h"),
        "branch_differs": ("", "h = self.fc(x)\nreturn h if h.device.type == 'cpu' else h * 2"),
        "branch_spares": ("", "h = x * 1\nreturn h.exp_() if x.device.type == 'cpu' else h.exp()"),
        "branch_meets": ("", "h = x * 1\nreturn h.exp() if x.device.type == 'cpu' else h.exp_()"),
        "is_meta": ("", "return x if x.is_meta else self.fc(x)"),
        "exact_type": ("", "assert type(x) is torch.Tensor\nreturn self.fc(x)"),
        "finfo": ("", "return self.fc(x).masked_fill(x > 1, torch.finfo(x.dtype).min)"),
        "iinfo": ("", "i = x.argmax(1)\nreturn x * math.log(torch.iinfo(i.dtype).max)"),
        "printed": ("", "print(x, str(x.shape), repr(x.device))\nreturn self.fc(x)"),
        "to_numpy": ("", "return torch.from_numpy(np.tanh(x.numpy())).to(x.device)"),
        "np_asarray": ("", "return torch.as_tensor(np.asarray(x.cpu()), device=x.device)"),
        "to_list": ("", "return self.fc(x).sum(1).tolist()"),
        "data_pointer": ("", "h = self.fc(x)\nreturn h * (h.data_ptr() != x.data_ptr())"),
        "strides": ("", "return self.fc(x) * x.t().stride(0)"),
        "shallow_copy": ("", "return copy.copy(self.fc(x)) + 1"),
        "layer_copied": ("", "return copy.deepcopy(self.fc)(x)"),
        "generator": (
            "",
            "g = torch.Generator().manual_seed(1)\n"
            "return x + torch.randn(4, 8, generator=g).to(x.device)",
        ),
        "fork_rng": ("", "with torch.random.fork_rng():\n    h = self.fc(x)\nreturn h"),
        "python_random": ("", "return self.fc(x) * random.Random(0).random()"),
        "sampled": ("", "return torch.distributions.Normal(self.fc(x), 1.0, False).sample()"),
        "weight_norm": (
            "self.fc = nn.utils.parametrizations.weight_norm(self.fc)",
            "return self.fc(x)",
        ),
        "old_spectral_norm": ("self.fc = nn.utils.spectral_norm(self.fc)", "return self.fc(x)"),
        "scripted": ("self.fc = torch.jit.script(self.fc)", "return self.fc(x)"),
        "default_device": ("", "with torch.device(x.device):\n    return x + torch.ones(8)"),
        "inner_gradient": (
            "",
            "with torch.enable_grad():\n    h = x.clone().requires_grad_()\n"
            "    return torch.autograd.grad(self.fc(h).tanh().sum(), h)[0]",
        ),
        "func_grad": ("", "return torch.func.grad(lambda h: h.sin().sum())(x)"),
        "data_assigned": ("", "self.fc.bias.data = self.fc.bias.data * 2\nreturn self.fc(x)"),
        "data_written": ("", "self.fc.weight.data.clamp_(-0.1, 0.1)\nreturn self.fc(x)"),
        "sparse": ("", "return torch.sparse.mm(x.relu().to_sparse(), self.fc.weight)"),
        "custom_op": ("", "return shift(self.fc(x))", _CUSTOM.format("x + 1")),
        "custom_numpy_op": (
            "",
            "return shift(x)",
            _CUSTOM.format("torch.from_numpy(x.numpy() + 1)"),
        ),
        "sgd": (
            "",
            _STEP.format(
                "nn.utils.clip_grad_value_(self.parameters(), 0.1)", "SGD", ", momentum=0.9"
            ),
        ),
        "adam_foreach": ("", _STEP.format("", "Adam", ", foreach=True")),
        "rmsprop": ("", _STEP.format("", "RMSprop", "")),
        "adagrad": ("", _STEP.format("", "Adagrad", "")),
    },
    "export": {
        "step_counter": (_COUNT, "self.n += 1\nreturn self.fc(x) * self.n"),
        "counts_unread": (_COUNT, "self.n += 1\nreturn self.fc(x)"),
        "moving_average": (_COUNT, "self.n.lerp_(x.mean(), 0.5)\nreturn x - self.n"),
        "key_cache": (
            "self.register_buffer('k', torch.zeros(8, 8))",
            "self.k.copy_(torch.cat([self.k[4:], self.fc(x)]))\nreturn x @ self.k.T",
        ),
        "writes_its_input": ("", "x.mul_(2)\nreturn self.fc(x)"),
        "cond": ("", "return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.fc(x),))"),
        "no_grad_block": ("", "with torch.enable_grad():\n    h = x.tanh()\nreturn h * 2"),
        "autocast_block": (
            "",
            "with torch.autocast('cpu', torch.bfloat16):\n    h = x.sign() @ x.sign().T\n"
            "return h.float()",
        ),
        "selects_by_mask": ("", "return self.fc(x)[x > 0]"),
        "unique_values": ("", "return torch.unique((x * 2).round())"),
        "item_as_scale": ("", "return x * x.argmax().item()"),
        "repeats_by_count": ("", "return x.repeat_interleave((x[:, 0] > 0).long() + 1, 0)"),
        "median": ("", "return self.fc(x).median(1).values"),
        "quantile": ("", "return self.fc(x).quantile(0.3, 1)"),
        "kth_value": ("", "return self.fc(x).kthvalue(3).values"),
        "most_common": ("", "return (x > 0).long().mode(1).values * 1.0"),
        "buckets": ("", "return torch.searchsorted(x.sort().values, self.fc(x)) * 1.0"),
        "histogram": ("", "return torch.histc(self.fc(x), 5, -1, 1)"),
        "solves": ("", "return torch.linalg.solve(x @ x.T + torch.eye(4), x)"),
        "cholesky": ("", "return torch.linalg.cholesky(x @ x.T + torch.eye(4))"),
        "matrix_exponential": ("", "return torch.linalg.matrix_exp(x[:, :4])"),
        "distances": ("", "return torch.cdist(x, self.fc(x), p=1)"),
        "gamma_functions": ("", "return x.abs().add(1).lgamma() + x.abs().add(1).digamma()"),
        "bessel": ("", "return torch.special.i0e(x) + torch.special.erfinv(x.tanh() / 2)"),
        "spectrogram": ("", "return torch.stft(x.flatten(), 8, return_complex=True).abs()"),
        "cumulative_product": ("", "return self.fc(x).cumprod(1) + x.cummin(0).values"),
        "unpools": (
            "",
            "h, at = F.max_pool2d(x[None], 2, return_indices=True)\n"
            "return F.max_unpool2d(h, at, 2)",
        ),
        "adaptive_max": ("", "return F.adaptive_max_pool2d(x[None], (3, 3))"),
        "bicubic": (
            "",
            "return F.interpolate(x[None, None], (3, 5), mode='bicubic', antialias=True)",
        ),
        "scatter_mean": (
            "",
            "return x.scatter_reduce(1, (x > 0).long(), self.fc(x), 'mean', include_self=False)",
        ),
        "half_floats": ("", "return (x.half() * 2).float() + x.to(torch.int8).bitwise_not()"),
        "lstm": ("self.r = nn.LSTM(8, 4, bidirectional=True)", "return self.r(x)[0]"),
    },
    "jit": {
        "plain": ("", "return self.fc(x).relu()"),
        "gives_dict": ("", "return {'b': self.fc(x), 'a': x.sum()}"),
        "gives_namedtuple": ("", "return Pair(self.fc(x), None)"),
        "gives_dataclass": ("", "return Out(self.fc(x))"),
        "gives_text": ("", "return self.fc(x), 'label'"),
        "branch_on_value": ("", "return self.fc(x) if x.sum() > 0 else -x"),
        "masked": ("", "return self.fc(x)[x > 0]"),
        "counts_in_buffer": (_COUNT, "self.n += 1\nreturn self.fc(x) * self.n"),
        "counts_in_python": ("self.n = 0", "self.n += 1\nreturn self.fc(x) * self.n"),
        "caches_a_tensor": (
            "self.c = None",
            "if self.c is None:\n"
            "    self.c = torch.arange(8, device=x.device) * 1.0\nreturn x + self.c",
        ),
        "unused_attribute": ("self.s = torch.rand(8)", "return self.fc(x)"),
        "always_dropout": ("", "return F.dropout(self.fc(x), 0.5, True)"),
        "output_hook": ("self.register_forward_hook(lambda m, a, o: o * 2)", "return self.fc(x)"),
        "inner_hook": (_HOOK + "forward_hook(lambda m, a, o: o * 2)", "return self.fc(x)"),
        "ranked": ("", "return self.fc(x).round().topk(3).values"),
    },
    "train": {
        "mlp": ("self.b = nn.Linear(8, 3)", "return self.b(self.fc(x).relu())"),
        "with_dropout": ("self.d = nn.Dropout(0.3)", "return self.d(self.fc(x)).tanh()"),
        "tied_with_dropout": (_TIE, "return self.out(F.dropout(self.fc(x), 0.3, self.training))"),
        "shared_layer": ("self.out = self.fc", "return self.out(self.fc(x).tanh())"),
        "frozen_bias": ("self.fc.bias.requires_grad_(False)", "return self.fc(x).sin()"),
        "unused_layer": ("self.b = nn.Linear(8, 3)", "return self.fc(x).sin()"),
        "straight_through": ("", "return Through.apply(self.fc(x) * 3)"),
        "faithful_function": ("", "return Swish.apply(self.fc(x))"),
        "tensor_hook": (
            "",
            "h = self.fc(x)\nif h.requires_grad:\n"
            "    h.register_hook(lambda g: g * 3)\nreturn h.sin()",
        ),
        "weight_hook": (
            "self.fc.weight.register_hook(lambda g: g * 0.5)",
            "return self.fc(x).sin()",
        ),
        "backward_hook": (
            "self.b = nn.Linear(8, 8)\n"
            "self.b.register_full_backward_hook(lambda m, i, o: (i[0] * 2,))",
            "return self.b(self.fc(x))",
        ),
        "reentrant": ("", "return checkpoint(torch.tanh, self.fc(x), use_reentrant=True)"),
        "checkpoint_dropout": (
            "self.d = nn.Dropout(0.3)",
            "return checkpoint(self.d, self.fc(x), use_reentrant=False)",
        ),
        "batch_norm": ("self.n = nn.BatchNorm1d(8)", "return self.n(self.fc(x)).sin()"),
        "running_mean": (
            _COUNT,
            "h = self.fc(x)\nself.n.mul_(0.9).add_(h.detach().mean())\nreturn h",
        ),
        "buffer_replaced": (
            _COUNT,
            "h = self.fc(x)\nself.n = self.n + h.detach().mean()\nreturn h",
        ),
        "logs_the_loss": (
            "",
            "loss = self.fc(x).pow(2).mean()\nself.last = loss.item()\nreturn loss",
        ),
        "kink_at_zero": ("nn.init.zeros_(self.fc.bias)", "return self.fc(x) + self.fc.bias.abs()"),
        "norm_of_zero": ("nn.init.zeros_(self.fc.bias)", "return self.fc(x) + self.fc.bias.norm()"),
        "reparameterised": ("", "h = self.fc(x)\nreturn h + h.exp() * torch.randn_like(h)"),
        "cross_entropy": ("", "return F.cross_entropy(self.fc(x), x.argmax(1))"),
        "encoder_layer": (
            "self.e = nn.TransformerEncoderLayer(8, 2, 16)",
            "return self.e(self.fc(x))",
        ),
        "gru": ("self.r = nn.GRU(8, 4)", "return self.r(self.fc(x))[0]"),
    },
}


def write(name: str, parts: tuple[str, ...], folder: Path) -> Path:
    initialise, forward = (textwrap.indent(part, " " * 8) for part in parts[:2])
    path = folder / f"idiom_{name}.py"
    path.write_text(
        f"{_HEAD}{''.join(parts[2:])}\nclass Model(nn.Module):\n    def __init__(self):\n"
        f"        super().__init__()\n        self.fc = nn.Linear(8, 8)\n{initialise}\n\n"
        f"    def forward(self, x):\n{forward}\n\n"
        "def build():\n    torch.manual_seed(0)\n    return Model().eval(), (torch.randn(4, 8),)\n"
    )
    return path
