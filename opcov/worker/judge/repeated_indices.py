"""Writes to a repeated index. PyTorch lets any of the written values win."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from opcov.calls.dispatch_log import Dispatch


@dataclass(frozen=True)
class RepeatedWrites:
    """For each value that competes with another: where in the written storage it goes."""

    places: torch.Tensor
    values: torch.Tensor

    def settled(self, expected: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
        """`found`, with the CPU's winner wherever another rightful one stands."""
        if found.shape != expected.shape or not expected.numel():
            return found
        offsets, order = _offsets(expected).flatten().sort()
        at = torch.searchsorted(offsets, self.places).clamp(max=len(offsets) - 1)
        elements, flat = order[at], found.flatten().clone()
        is_winner = (offsets[at] == self.places) & (flat[elements] == self.values.to(flat.dtype))
        flat[elements[is_winner]] = expected.flatten()[elements[is_winner]].to(flat.dtype)
        return flat.view(found.shape)


def repeated_writes_in(dispatches: Sequence[Dispatch]) -> RepeatedWrites | None:
    writes = [found for each in dispatches if (found := _written(each))]
    if len(writes) != 1:
        return None
    places, values = (each.flatten() for each in torch.broadcast_tensors(*writes[0]))
    places, order = places.sort()
    values = values[order]
    rivals = places[1:][(places[1:] == places[:-1]) & (values[1:] != values[:-1])]
    is_repeated = torch.isin(places, rivals)
    return RepeatedWrites(places[is_repeated], values[is_repeated]) if len(rivals) else None


def _written(dispatch: Dispatch) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Reading with the same index tells where each value goes."""
    given = dispatch.arguments
    if given.get("accumulate") or given.get("reduce"):
        return None
    match dispatch.family:
        case "index_put" | "_index_put_impl":
            if all(each is None or each.dtype == torch.bool for each in given["indices"]):
                return None
            places = torch.ops.aten.index(_targets(dispatch), given["indices"])
            surplus = max(given["values"].dim() - places.dim(), 0)
            return places, given["values"].reshape(given["values"].shape[surplus:])
        case "scatter" if "src" in given and given["index"].numel():
            corner = tuple(slice(size) for size in given["index"].shape[: given["src"].dim()])
            return _targets(dispatch).gather(given["dim"], given["index"]), given["src"][corner]
        case "put":
            return _targets(dispatch).take(given["index"]).flatten(), given["source"].flatten()
        case "index_copy":
            return _targets(dispatch).index_select(given["dim"], given["index"]), given["source"]
    return None


def _targets(dispatch: Dispatch) -> torch.Tensor:
    """An op that is not in place writes to a copy."""
    target = dispatch.arguments["self"]
    return _offsets(target if dispatch.name.endswith("_") else torch.empty_like(target))


def _offsets(tensor: torch.Tensor) -> torch.Tensor:
    offsets = torch.tensor(tensor.storage_offset())
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = offsets.unsqueeze(-1) + torch.arange(size) * stride
    return offsets
