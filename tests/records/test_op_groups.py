"""The groups of ops by which rules are keyed."""

import pytest

from opcov.calls import operations
from opcov.records import op_groups
from opcov.records.op_stems import stem

GROUPS = {n: each for n, each in vars(op_groups).items() if isinstance(each, op_groups.OpGroup)}


@pytest.mark.parametrize("name", GROUPS)
def test_every_name_is_a_real_ops(name):
    others = (op for _, ops in operations._LIBRARIES.values() for op in ops.split())
    known = set(map(stem, (*operations._NAMES, *others)))
    assert GROUPS[name].stems
    assert GROUPS[name].stems - known == set()


@pytest.mark.parametrize(
    ("group", "inside", "outside"),
    [
        (op_groups.STRUCTURED, "torch.isin", "torch.isinf"),
        (op_groups.LINEAR_ALGEBRA, "aten._linalg_solve_ex.default", "torch.resolve_conj"),
        (op_groups.FREE_SIGNS, "torch.linalg.qr", "torch.Tensor.sqrt"),
        (op_groups.FREE_SIGNS, "aten._linalg_eigh.default", "torch._weight_norm"),
    ],
)
def test_a_name_does_not_match_a_part_of_another(group, inside, outside):
    assert inside in group
    assert outside not in group
