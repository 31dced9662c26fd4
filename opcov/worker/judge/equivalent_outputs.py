"""Forms in which all right answers of an op are the same."""

from collections.abc import Callable

import torch

from opcov.calls.dispatch_log import Dispatch

# Takes the call's name, its one working dispatch and its outputs. Returns named values.
Form = Callable[[str, Dispatch, list[torch.Tensor]], dict[str, torch.Tensor]]

_POOLS = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
# `argmax`, `max` and their like are absent: PyTorch promises the first index among ties.
SELECTIONS = frozenset(
    ("topk", "sort", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin", *_POOLS)
)
# Every device of PyTorch's breaks their ties in one way.
STEADY = frozenset(("cummax", "cummin", *_POOLS))
FACTORISATIONS = frozenset(
    ("_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_eigvals", "linalg_qr")
)


class Invalid(Exception):
    """Outputs that are wrong whatever the reference says."""


def selected_values(
    op: str, dispatch: Dispatch, outputs: list[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The values, and in place of the indices the values that they point at."""
    names = (
        ["values", "indices"] if len(outputs) == 2 else ["indices" if "argsort" in op else "values"]
    )
    found = dict(zip(names, outputs, strict=True))
    arguments = dispatch.arguments
    if "indices" in found and not arguments.get("stable") and arguments["self"].numel() > 1:
        found["values at the indices"] = _select(dispatch, found.pop("indices"))
    if arguments.get("sorted") is False:
        return {name: values.sort(arguments["dim"]).values for name, values in found.items()}
    return found


def _select(dispatch: Dispatch, indices: torch.Tensor) -> torch.Tensor:
    source, index = dispatch.arguments["self"], indices.long()
    if dispatch.family in _POOLS:
        source, axis = source.flatten(-_POOLS[dispatch.family]), -1
        index = index.reshape(*source.shape[:-1], -1)
    else:
        axis = dispatch.arguments["dim"]
        index = index if index.dim() == source.dim() else index.unsqueeze(axis)
    if ((index < 0) | (index >= source.shape[axis])).any():
        raise Invalid("an index is out of range")
    if dispatch.family in ("topk", "sort") and (index.sort(axis).values.diff(dim=axis) == 0).any():
        raise Invalid("an index is repeated")
    return source.gather(axis, index).reshape(indices.shape)


def grouped_rows(
    op: str, dispatch: Dispatch, outputs: list[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """A grouped product, less what lies past its last group, which PyTorch never writes."""
    (product,), arguments = outputs, dispatch.arguments
    axis = {(2, 3): 0, (3, 2): 1}.get((arguments["self"].dim(), arguments["mat2"].dim()))
    if axis is not None and len(ends := arguments["offs"]):
        product = product.narrow(axis, 0, int(ends[-1].clamp(0, product.shape[axis])))
    return {"output": product}


def invariants(op: str, dispatch: Dispatch, outputs: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """The factors' product and the properties that define them."""
    parts = [t.to(torch.complex128 if t.is_complex() else torch.float64) for t in outputs]
    match dispatch.family, parts:
        case "_linalg_svd", [u, s, v] if dispatch.arguments["compute_uv"]:
            vh, rank = v if "linalg" in op else v.mH, s.shape[-1]
            product = (u[..., :rank] * s.unsqueeze(-2)) @ vh[..., :rank, :]
            return {"S": s, "U S Vh": product, "Uh U": u.mH @ u, "Vh V": vh @ vh.mH}
        case "_linalg_eigh", [w, v] if v.numel():
            return {"eigenvalues": w, "V L Vh": (v * w.unsqueeze(-2)) @ v.mH, "Vh V": v.mH @ v}
        case "linalg_qr", [q, r]:
            triangle = {"Rh R": r.mH @ r, "R below the diagonal": r.tril(-1) + r.abs().sum()}
            return triangle | ({"Q R": q @ r, "Qh Q": q.mH @ q} if q.numel() else {})
        case "linalg_eig" | "_linalg_eigvals" | "linalg_eigvals", [w, *vectors]:
            found = {"eigenvalues": torch.complex(w.real.sort().values, w.imag.sort().values)}
            for v in vectors:
                found["V L inv(V)"] = (v * w.unsqueeze(-2)) @ torch.linalg.inv_ex(v).inverse
                found["lengths of V"] = torch.linalg.vector_norm(v, dim=-2)
            return found
    return {f"output {position}": part for position, part in enumerate(parts)}
