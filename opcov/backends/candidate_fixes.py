"""The one list of fixes to try for a broken or missing op, the likeliest first.

A fix can take two forms: an edit to the backend's source, for a patch, and a cure, which is
registered in the running backend, as workaround.py does. Some kinds have only one of them.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import torch._decomp

from opcov.backends.jax_patches import source_edits
from opcov.backends.jax_patches.draft import Draft
from opcov.backends.jax_patches.source_edits import Proposal, Target
from opcov.calls.operations import resolve
from opcov.records.guidance import Breakage, Cure, FixTarget
from opcov.records.op_names import without_overload


@dataclass(frozen=True)
class _Kind:
    edits: Callable[[Draft, Target], Iterable[Proposal]] = lambda draft, target: ()
    cures: Callable[[Breakage], Iterable[Cure]] = lambda breakage: ()


def _shipped(breakage: Breakage) -> Iterator[Cure]:
    return (Cure("lowering", ops) for ops in breakage.shipped)


def _twins(breakage: Breakage) -> Iterator[Cure]:
    for name in breakage.overloads:
        if (op := without_overload(name)).endswith("_") and not op.endswith("__"):
            yield Cure("twin", (name,))


def _decompositions(breakage: Breakage) -> Iterator[Cure]:
    known = torch._decomp.decomposition_table
    return (Cure("decomposition", (n,)) for n in breakage.overloads if resolve(n) in known)


def _detours(breakage: Breakage) -> Iterator[Cure]:
    """The narrowest first, and the model's own calls last."""
    blamed = tuple(dict.fromkeys(lowering.op for lowering in breakage.lowerings))
    choices = dict.fromkeys((breakage.overloads, blamed, breakage.calls))
    return (Cure("detour", ops) for ops in choices if ops)


_KINDS = (
    _Kind(source_edits.use_shipped_lowering, _shipped),
    _Kind(source_edits.accept_storage_hints),
    _Kind(source_edits.move_host_tensors),
    _Kind(source_edits.write_result_back),
    _Kind(source_edits.use_out_of_place_twin, _twins),
    _Kind(source_edits.share_sibling_lowering),
    _Kind(source_edits.delete_override),
    _Kind(source_edits.use_decomposition, _decompositions),
    _Kind(source_edits.use_composite_kernel),
    _Kind(source_edits.use_jax_namesake),
    _Kind(source_edits.use_python_reference),
    # A patch never computes on the CPU.
    _Kind(cures=_detours),
)


def edits_for(draft: Draft, named: FixTarget) -> Iterator[Proposal]:
    target = Target.of(named)
    return (proposal for kind in _KINDS for proposal in kind.edits(draft, target))


def cures_for(breakage: Breakage, allowed: Collection[str]) -> Iterator[Cure]:
    """`allowed` are the kinds of cure that the backend can register."""
    return (cure for kind in _KINDS for cure in kind.cures(breakage) if cure.kind in allowed)
