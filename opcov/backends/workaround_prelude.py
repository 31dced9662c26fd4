"""Stand-ins for broken lowerings. This heads workaround.py, so it imports no opcov.

Import workaround.py before running a model. Its lowerings, and each entry of its CURES, made a
blocker's failing calls pass. A detour copies tensors to the CPU and back, so it is slow and does
not work under jax.jit. NOT_CURED lists what still fails.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._decomp
import torch._refs  # Registers most of the decompositions.
from torch.utils._pytree import tree_map, tree_map_only

# Their second result, the sequence lengths, belongs on the CPU.
_HOST_LENGTHS = ("_pack_padded_sequence", "_pad_packed_sequence")


def twin(op: Any) -> Callable[..., Any]:
    """An in-place op, as its out-of-place form and a copy."""
    packet = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"))
    functional = getattr(packet, op._overloadname)
    return lambda target, *args, **kwargs: target.copy_(functional(target, *args, **kwargs))


def decomposition(op: Any) -> Callable[..., Any]:
    """An op, in terms of other ops, as PyTorch defines it."""
    return torch._decomp.decomposition_table[op]


def detour(torchax: Any, function: Any) -> Callable[..., Any]:
    """A function of torchax tensors that runs on the CPU."""
    env = torchax.default_env()

    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        try:
            return run(args, kwargs, widen=False)
        except (RuntimeError, IndexError):
            # PyTorch wants 64-bit indices, which these were before JAX narrowed them.
            return run(args, kwargs, widen=True)

    def run(args: Any, kwargs: Any, widen: bool) -> Any:
        moved = []

        def to_cpu(value: Any) -> Any:
            if isinstance(value, torch.device):
                return torch.device("cpu")
            if not hasattr(value, "_env"):
                return value
            host = torchax.ops.mappings.j2t(value.jax()).clone()
            host = host.long() if widen and host.dtype == torch.int32 else host
            moved.append((value, host, host.clone()))
            return host

        def to_jax(tensor: torch.Tensor) -> Any:
            originals = [original for original, host, _ in moved if host is tensor]
            return originals[0] if originals else env.to_xla(tensor)

        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            args, kwargs = tree_map(to_cpu, (args, kwargs))
            returned = function(*args, **kwargs)
            written = [
                (original, env.to_xla(host))
                for original, host, before in moved
                if not torch.allclose(host, before, 0, 0, equal_nan=True)
            ]
            result = tree_map_only(torch.Tensor, to_jax, returned)
        # Not with `copy_`, which may be the very op that takes the detour.
        for original, values in written:
            array = values.jax().astype(original.jax().dtype)
            # Only a view has this.
            if hasattr(original, "update"):
                original.update(array)
            else:
                original._elem = array
        if function.__name__.partition(".")[0] in _HOST_LENGTHS:
            return result[0], returned[1]
        return result

    return on_cpu


def register(torchax: Any, kind: str, name: str) -> None:
    """Put a stand-in in place of `name`: `aten.op.overload`, or a function under `torch`."""
    path = name.split(".")
    op = functools.reduce(getattr, path[1:] if path[0] == "torch" else ["ops", *path], torch)
    makers = {"twin": twin, "decomposition": decomposition}
    stand_in = makers[kind](op) if kind in makers else detour(torchax, op)
    env = torchax.default_env()
    if path[1] == "Tensor" and path[2] in vars(torchax.tensor.Tensor):
        setattr(torchax.tensor.Tensor, path[2], stand_in)
        return
    entry = env._ops[op] = copy.copy(next(iter(env._ops.values())))
    entry.torch_op, entry.func, entry.is_jax_function, entry.needs_env = op, stand_in, False, False
    # Only as a view op does it get slices as they are, and so can write through them.
    entry.is_view_op = kind != "decomposition"
