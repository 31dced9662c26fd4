"""A stored trace cannot show whether right integers in another dtype harm its model."""

import pytest
import torch
from helpers import cases_of, cpu_backend

from opcov.checking.integer_widths import with_widths_excused
from opcov.records.traces import Recording, Use
from opcov.records.verdicts import WholeModel
from opcov.results.status import standing
from opcov.worker.judge.verdicts import check_case


@pytest.mark.parametrize(
    ("lowering", "status"),
    [
        (lambda op, *args: op(*args), "ready"),
        (lambda op, *args: op(*args).int(), "incomplete"),
        (lambda op, *args: op(*args).int() + 1, "blocked"),
        (lambda op, *args: op(*args).float(), "incomplete"),
        (lambda op, *args: op(*args) + 0.25, "blocked"),
        (lambda op, *args: op(*args).bool(), "blocked"),
    ],
)
def test_status(lowering, status):
    (case,) = cases_of(lambda x: x.cumsum(0), torch.tensor([1, 0, 1], dtype=torch.int32))
    verdict, recording = check_case(cpu_backend(cumsum=lowering), case), Recording((Use(case),))
    whole = with_widths_excused(WholeModel("not_run"), recording, {case.id: verdict})
    assert standing(recording, [(Use(case), verdict)], whole).status == status
