"""The judge's rules by op family.

A call's family follows from the aten ops that PyTorch dispatches it to on the CPU, so the many
spellings of one operation need no rows of their own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from opcov.calls.dispatch_log import UNINITIALISED, Dispatch
from opcov.worker.judge import equivalent_outputs

Comparison = Literal["structure", "distribution", "exact", "elementwise", "sum", "normwise"]

LEAST_FLOOR = 4


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MOVEMENT = _names("""
    _local_scalar_dense _to_copy _unsafe_view _unsafe_index amax amin aminmax argmax argmin cat
    channel_shuffle clone constant_pad_nd copy diag_embed diagonal_copy diagonal_scatter embedding
    eye fill flip full full_like gather im2col index index_copy index_fill index_put index_select
    _index_put_impl lift_fresh_copy masked_fill masked_scatter masked_select max maximum min minimum
    new_full new_ones new_zeros nonzero ones ones_like pixel_shuffle pixel_unshuffle put
    reflection_pad1d reflection_pad2d reflection_pad3d relu repeat repeat_interleave
    replication_pad1d replication_pad2d replication_pad3d roll rot90 scalar_tensor scatter
    select_scatter slice_scatter stack take tril triu unsafe_split unsafe_split_with_sizes
    upsample_nearest1d upsample_nearest2d upsample_nearest3d where zero zeros zeros_like
""")
SUMS = _names("""
    _adaptive_avg_pool2d _adaptive_avg_pool3d _embedding_bag _embedding_bag_forward_only _trilinear
    addbmm addmm addmv avg_pool2d avg_pool3d baddbmm bincount bmm col2im convolution cumsum dot
    index_add index_put _index_put_impl mean mm mv nansum put scatter scatter_add scatter_reduce
    segment_reduce sum trace vdot
""")
# What composite ops wrap around a sum, such as the bias of `linear`.
_AROUND_SUMS = _names("add div mul")
# Steps in a function, where a rounding error upstream becomes a large one downstream.
JUMPS = _names("""
    angle atan2 ceil div fake_quantize_per_channel_affine_cachemask floor floor_divide fmod frac
    fake_quantize_per_tensor_affine_cachemask hardshrink heaviside histc remainder roi_pool round
    sgn sign threshold trunc
""")


def only_moves(dispatch: Dispatch) -> bool:
    accumulates = dispatch.arguments.get("accumulate") or dispatch.arguments.get("reduce")
    moves = dispatch.family in MOVEMENT and not accumulates
    return (
        moves
        or dispatch.is_view
        or dispatch.name in UNINITIALISED
        or dispatch.name == "_linalg_check_errors"
    )


def is_jump(dispatch: Dispatch) -> bool:
    if dispatch.family == "div":
        return dispatch.arguments.get("rounding_mode") is not None
    return dispatch.family in JUMPS


def working(dispatches: Sequence[Dispatch]) -> list[Dispatch]:
    """The dispatches that compute something."""
    return [dispatch for dispatch in dispatches if not only_moves(dispatch)]


def _is_uninitialised(dispatches: Sequence[Dispatch]) -> bool:
    allocations = [d for d in dispatches if not d.is_view or d.family == "resize"]
    return bool(allocations) and all(d.family in (*UNINITIALISED, "resize") for d in allocations)


def _is_single(names: frozenset[str]) -> Callable[[Sequence[Dispatch]], bool]:
    def applies(dispatches: Sequence[Dispatch]) -> bool:
        found = working(dispatches)
        return len(found) == 1 and found[0].family in names

    return applies


def _is_sum(dispatches: Sequence[Dispatch]) -> bool:
    names = {dispatch.family for dispatch in working(dispatches)}
    return bool(names & SUMS) and names <= SUMS | _AROUND_SUMS


def _is_pointwise(dispatches: Sequence[Dispatch]) -> bool:
    return all(torch.Tag.pointwise in dispatch.op.tags for dispatch in working(dispatches))


@dataclass(frozen=True)
class Rule:
    name: str
    applies: Callable[[Sequence[Dispatch]], bool]
    comparison: Comparison
    why: str
    # Turns outputs that may rightly differ into ones that may not.
    form: equivalent_outputs.Form | None = None
    # The tolerance's floor, in rounding steps of the result's dtype. Half floats, which are
    # accumulated in float32, always get the least.
    floor: int = LEAST_FLOOR


RANDOM = Rule("random", lambda _: False, "distribution", "each backend has its own random stream")
GRADIENT = Rule(
    "gradient", lambda _: False, "normwise", "a backward pass sums terms that cancel", floor=32
)
RULES = (
    Rule("uninitialised", _is_uninitialised, "structure", "fresh memory may hold anything"),
    Rule("movement", lambda d: not working(d), "exact", "moving or picking values rounds nothing"),
    Rule(
        "ties",
        _is_single(equivalent_outputs.SELECTIONS),
        "exact",
        "among equal values, any index is right",
        equivalent_outputs.selected_values,
    ),
    Rule(
        "factorisation",
        _is_single(equivalent_outputs.FACTORISATIONS),
        "normwise",
        "signs, phases and bases of equal eigenvalues are free, but their products are not",
        equivalent_outputs.invariants,
        floor=32,
    ),
    Rule(
        "groups",
        _is_single(_names("_grouped_mm")),
        "normwise",
        "rows that are in no group may hold anything",
        equivalent_outputs.grouped_rows,
    ),
    Rule("sum", _is_sum, "sum", "terms may be added in any order, and may cancel", floor=32),
    Rule("pointwise", _is_pointwise, "elementwise", "one large element must not excuse the rest"),
    Rule("general", lambda _: True, "normwise", "rounding errors scale with the largest output"),
)


def rule_for(dispatches: Sequence[Dispatch], is_random: bool) -> Rule:
    return RANDOM if is_random else next(rule for rule in RULES if rule.applies(dispatches))
