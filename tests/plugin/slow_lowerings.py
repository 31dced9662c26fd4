"""With `--import`, some of torchax's lowerings are right and slow, and one is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torchax.ops import jaten, mappings, ops_registry

aten = torch.ops.aten


def _by_callback(x):
    return jax.pure_callback(np.tan, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def _by_torch(x):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return mappings.t2j(torch.cosh(mappings.j2t(x)))


def _by_rows(x):
    return jnp.stack([jnp.arctan(row) for row in x])


assert jaten
for op, lowering in {
    aten.sinh: lambda x: jnp.asarray(np.sinh(np.asarray(x))),
    aten.tan: _by_callback,
    aten.cosh: _by_torch,
    aten.atan: _by_rows,
    aten.bmm: lambda x, y: 1.001 * (x @ y),
}.items():
    ops_registry.register_torch_dispatch_op(op, lowering)
