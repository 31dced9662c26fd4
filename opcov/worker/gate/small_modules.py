"""Modules that each lean on one thing outside the lowerings, so that no fault hides another."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

# By name, how to build each and the modes to run it in.
MODULES: dict[str, tuple[Callable[[], nn.Module], tuple[str, ...]]] = {}
_T = TypeVar("_T", bound=Callable[..., Any])


def inputs_of(module: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """One matrix, unless the module makes others from it."""
    x = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    return getattr(module, "inputs", lambda x: ((x,), {}))(x)


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


def _in(*modes: str) -> Callable[[_T], _T]:
    def register(made: _T) -> _T:
        build = made if isinstance(made, type) else partial(_Function, made)
        MODULES[made.__name__.lower()] = (build, modes)
        return made

    return register


@_in("eager", "jit", "train", "export")
class Layers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x)
        return x


@_in("eager", "jit", "train", "export")
class Large(nn.Module):
    """With a real vocabulary, a long sequence, a high rank and more weights than a list of ten."""

    ids: Tensor
    grid: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2**17 + 3, 8)
        self.shifts = nn.ParameterList(torch.randn(8) for _ in range(70))
        self.register_buffer("ids", torch.arange(2**12 + 3) * 32 % (2**17 + 3))
        self.register_buffer("grid", torch.randn(2, 1, 2, 1, 2, 1, 8))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shifted = x + torch.stack(list(self.shifts)).view(70, 1, 8)
        return self.embedding(self.ids), self.embedding.weight * x[0], shifted.sum(1) * self.grid


@_in("eager", "jit", "train", "export")
class Inputs(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))

    def inputs(self, x: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (x, x.cos(), [x.sin(), x > 0], {"b": x.exp(), "a": x.argmax(1).int() % 6}), {}

    def forward(self, x: Tensor, y: Tensor, pair: list[Tensor], named: dict[str, Tensor]) -> Any:
        mixed = torch.where(pair[1], pair[0], named["b"])
        return (x - 2 * y) * self.weight, mixed.index_select(0, named["a"])


@_in("eager", "jit", "export")
class Keywords(nn.Module):
    def inputs(self, x: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (x,), {"scale": x.cos(), "shift": x.sin()}

    def forward(self, x: Tensor, *, scale: Tensor, shift: Tensor) -> Tensor:
        return x * scale + shift


@_in("eager", "export")
class Constants(nn.Module):
    """Tensors that its state dict lacks."""

    table: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))
        self.register_buffer("table", torch.randn(8), persistent=False)
        self.first, self.second = torch.tensor(2.0), torch.tensor(3.0)

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.weight + self.table) * self.first + self.second


@_in("eager", "jit", "train", "export")
class Tied(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(8, 8) for _ in range(3))
        self.second.weight = self.third.weight = self.first.weight

    def forward(self, x: Tensor) -> Tensor:
        return self.third(self.second(self.first(x).sin()).sin())


@_in("eager", "jit", "train", "export")
class Buffers(nn.Module):
    scale: Tensor
    order: Tensor
    keep: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))
        self.frozen = nn.Parameter(torch.randn(8), requires_grad=False)
        self.register_buffer("scale", torch.randn(8, 6).T)
        self.register_buffer("order", torch.tensor([5, 0, 3, 3, 1, 2]))
        self.register_buffer("keep", torch.arange(8) % 3 > 0)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = x.index_select(0, self.order) * self.weight + self.frozen
        return torch.where(self.keep, y, self.scale), y - self.scale


@_in("eager", "train", "export")
class Statistics(nn.Module):
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("total", torch.ones(8))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        self.total.add_(x.sum(0))
        return self.linear(x), x.cos()


@_in("eager", "jit", "export")
class Dtypes(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        names = ("bfloat16", "float16", "float32", "int8", "int16", "int32", "uint8", "complex64")
        for name in names:
            dtype = getattr(torch, name)
            values = torch.tensor([0, 1, 200.0, 3.25, 1e-3, 70000]).to(torch.float64)
            is_whole = not (dtype.is_floating_point or dtype.is_complex)
            self.register_buffer(
                f"as_{name}", (values.long() if is_whole else values[:5]).to(dtype)
            )

    def forward(self, x: Tensor) -> list[Any]:
        own = list(self.buffers())
        return [x + 1, *(each.clone() for each in own), *(x[0, :1] + each.itemsize for each in own)]


@_in("eager", "jit", "train")
class Detached(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        y = self.linear(x)
        return y * y.detach().cos()


@_in("eager", "jit", "export")
def nested_results(x: Tensor) -> dict[str, Any]:
    return {"sum": x.sum(), "pair": (x.sin(), [x.cos(), x > 0])}


@_in("eager", "jit", "export")
def passes_keywords(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.add(x, x.sin(), alpha=3), nn.functional.gelu(x * 3, approximate="tanh")


@_in("eager", "jit")
def writes_through_a_slice(x: Tensor) -> tuple[Tensor, Tensor]:
    y = x * 2
    part = y[1:4]
    part.add_(1)
    part.mul_(x[2:5])
    return y, part + 0


@_in("eager", "jit")
def writes_through_nested_slices(x: Tensor) -> Tensor:
    y = x * 2
    y[1:][:, 2:7][1:4, ::2].mul_(3)
    return y


@_in("eager", "jit")
def writes_through_large_slices(x: Tensor) -> tuple[Tensor, Tensor]:
    long, high = x.repeat(2**15, 1), x.repeat(2, 1, 2, 1, 2, 1, 1)
    long[5:-5].add_(1)
    high[1:, :, :1, :, 1:, 2:, 1:].mul_(3)
    return long, high


@_in("eager", "jit")
def writes_through_slices_of_other_dtypes(x: Tensor) -> list[Tensor]:
    dtypes = (torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int32, torch.complex64)
    wholes = [(x.abs() * 9).to(dtype) for dtype in dtypes]
    for whole in wholes:
        whole[1:4].add_(whole[2:5] * 2)
    return wholes


@_in("eager", "jit")
def assigns_to_a_slice(x: Tensor) -> Tensor:
    y = x * 2
    y[1:5][1:3] = 7.0
    y[2:][1:][:, 1:3] = 5.0
    return y


@_in("eager", "jit")
def copies_into_a_slice(x: Tensor) -> Tensor:
    y = x * 2
    y[:, 1:3].copy_(x[:, 4:6])
    y[4:].copy_(y[:2])
    return y


@_in("eager", "jit")
def reads_a_slice_after_a_write(x: Tensor) -> tuple[Tensor, Tensor]:
    y = x * 2
    rows, corner = y[2:5], y[1:][:2, 3:]
    y.add_(1)
    return rows * 1, corner * 1


@_in("eager", "jit")
def reads_the_form_of_a_slice(x: Tensor) -> Tensor:
    part = x[1:5][:, :3]
    size = part.shape[0] + 10 * part.shape[1] + 100 * part.ndim + 1000 * part.dim()
    return torch.full([2], float(size), device=part.device, dtype=part.dtype) + part.sum()


@_in("eager", "jit")
def reads_the_dtype_of_a_slice(x: Tensor) -> list[Tensor]:
    parts = (x.bfloat16()[1:3], (x > 0)[:, 2:], (x * 9).to(torch.int16)[1:][:2])
    return [x + part.dtype.itemsize + 10 * part.dtype.is_floating_point for part in parts]


@_in("eager", "jit")
def assigns_by_index(x: Tensor) -> Tensor:
    y = x * 2
    y[0] = 3.0
    y[2:4, 1] = x[0, :2]
    y[torch.arange(2, device=x.device) + 4] = x[:2]
    return y


@_in("eager", "jit")
def assigns_by_mask(x: Tensor) -> tuple[Tensor, Tensor]:
    y, z = x * 2, x * 3
    y[x > 0] = 5.0
    z[(x[:, 0] > 0,)] = 1.0
    return y, z


@_in("eager")
def writes_to_out(x: Tensor) -> Tensor:
    y = x * 2
    torch.add(x, x.sin(), out=y)
    return y


@_in("eager")
def assigns_data(x: Tensor) -> Tensor:
    y = x * 2
    y.data = x.sin()
    y.data.add_(1)
    return y


@_in("eager", "jit")
def casts(x: Tensor) -> list[Tensor]:
    half = x.to(torch.bfloat16)
    found = [half, x.to(half), x.to(x.device, torch.float16), (x * 9).to(dtype=torch.int32)]
    found += (x[1:3].to(torch.bfloat16), x.to(torch.float16, non_blocking=True), x.to(x.device))
    return [each.float() + each.dtype.itemsize for each in found]


@_in("eager", "jit")
def constructs(x: Tensor) -> list[Tensor]:
    on = x.device
    return [
        x + torch.ones(8, device=on) + torch.arange(8, device=on) + torch.eye(6, 8, device=on),
        x * torch.tensor([2.5], device=on) + torch.linspace(0, 1, 8, device=on),
        x * torch.tensor(3.0),
    ]


@_in("eager")
def goes_to_the_cpu_and_back(x: Tensor) -> list[Tensor]:
    listed, half = torch.tensor(x.sum(0).tolist()), x.to("cpu", torch.float16)
    return [
        x.cpu().sin().to(x.device),
        half.float().to(x.device) + half.dtype.itemsize,
        listed.to(x.device) + x.sum().item(),
    ]
