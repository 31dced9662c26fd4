"""A model's calls in order, with the dataflow between them and its inputs and weights."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opcov.calls.arguments import leaves
from opcov.calls.private_values import PrivateIntegers
from opcov.records.cases import Call
from opcov.records.traces import Site


@dataclass
class Step:
    call: Call
    site: Site = field(default_factory=Site)
    # Arguments whose values the call changes, and those whose shape or storage it changes.
    writes: list[int] = field(default_factory=list)
    reshapes: list[int] = field(default_factory=list)
    # Pairs of an output and the argument that it is a view of.
    views: list[tuple[int, int]] = field(default_factory=list)
    # Arguments that autograd was following.
    tracked: list[int] = field(default_factory=list)
    # The call's aten name, and the aten ops that it dispatches to on the CPU.
    ops: list[str] = field(default_factory=list)
    signature: str = ""
    # Whether it needs values on the host: for its result, or for that result's shape.
    reads: bool = False
    # Why the call cannot be repeated. What it made or changed enters the graph as constants.
    unchecked: str | None = None
    # The id of the case that stands for this step, and those for its write's other readers.
    case: str = ""
    alias_cases: list[str] = field(default_factory=list)


@dataclass
class Graph:
    steps: list[Step] = field(default_factory=list)
    # Slots that no step fills, with their values on first use.
    constants: dict[int, torch.Tensor] = field(default_factory=dict)
    host: set[int] = field(default_factory=set)
    requires_grad: set[int] = field(default_factory=set)
    # In a training step, the constants whose gradients are wanted.
    trained: set[int] = field(default_factory=set)
    # Slots that hold floating-point or complex numbers.
    inexact: set[int] = field(default_factory=set)
    # What can be seen once the model has returned: outputs, inputs and state.
    results: list[int] = field(default_factory=list)
    # By its name in the module, the slot of each weight and buffer at the end.
    state: dict[str, int] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)
    # The paths of the submodules whose weights no call reads, and the gaps that leaves. Unlike the
    # others, no run on these inputs can close them.
    unreached: list[str] = field(default_factory=list)
    open_gaps: list[str] = field(default_factory=list)
    # The Python numbers that the model was given, or read from its tensors.
    numbers: set[float] = field(default_factory=set)

    def note_numbers(self, value: Any) -> None:
        for leaf in leaves(value):
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iuf":
                # Of floats, it only matters that there were some.
                self.numbers.update(leaf.flat[: 1 if leaf.dtype.kind == "f" else None].tolist())
            elif type(leaf) in (int, float):
                self.numbers.add(leaf)

    def private_integers(self) -> PrivateIntegers:
        return PrivateIntegers(self.constants.values(), self.numbers)

    def last_uses(self) -> dict[int, int]:
        """For each slot, the last step that touches it. Results outlive every step."""
        last = {}
        for index, step in enumerate(self.steps):
            for slot in (*step.call.inputs, *step.call.outputs):
                if slot is not None:
                    last[slot] = index
        return last | dict.fromkeys(self.results, len(self.steps))

    def parents(self) -> dict[int, tuple[int, int]]:
        """For each view, the slot that it is a view of and the step that took it."""
        return {
            view: (parent, index)
            for index, step in enumerate(self.steps)
            for view, parent in step.views
        }

    def changed_bases(self) -> set[int]:
        """The tensors whose values, shape or storage some step changes, itself or by a view."""
        parents = self.parents()
        changed = {slot for step in self.steps for slot in (*step.writes, *step.reshapes)}
        return {lineage(slot, parents)[-1] for slot in changed}

    def walk(
        self, *runs: dict[int, torch.Tensor], last_uses: Mapping[int, int] | None = None
    ) -> Iterator[tuple[int, Step, list[int]]]:
        """Each step, with the constants that it is the first to use. The caller runs it.

        Every run gets those constants before the step, and loses a slot after its last use.
        """
        # On the CPU, moving a host tensor to the backend makes no copy that a write could go to.
        changed, expired = self.changed_bases() | self.host, defaultdict(list)
        for slot, index in (last_uses or self.last_uses()).items():
            expired[index].append(slot)
        for index, step in enumerate(self.steps):
            fresh = [slot for slot in step.call.inputs if slot not in runs[0]]
            for run, slot in itertools.product(runs, fresh):
                constant = self.constants[slot]
                run[slot] = constant.clone() if slot in changed else constant
            yield index, step, fresh
            for run, slot in itertools.product(runs, expired.get(index, ())):
                run.pop(slot, None)

    def save(self, path: Path) -> None:
        structure = {
            "steps": self.steps,
            "trained": sorted(self.trained),
            "inexact": sorted(self.inexact),
            "host": sorted(self.host),
            "requires_grad": sorted(self.requires_grad),
            "results": self.results,
            "numbers": list(self.numbers),
            "state": self.state,
            "unreached": self.unreached,
            "open_gaps": self.open_gaps,
        }
        torch.save(
            {"structure": json.dumps(structure, default=asdict), "constants": self.constants}, path
        )

    @classmethod
    def load(cls, path: Path) -> "Graph":
        stored = torch.load(path, weights_only=True, mmap=True)
        structure = json.loads(stored["structure"])
        return cls(
            steps=[_step(**fields) for fields in structure["steps"]],
            constants=stored["constants"],
            host=set(structure["host"]),
            requires_grad=set(structure["requires_grad"]),
            trained=set(structure["trained"]),
            inexact=set(structure["inexact"]),
            results=structure["results"],
            numbers=set(structure["numbers"]),
            state=structure["state"],
            unreached=structure["unreached"],
            open_gaps=structure["open_gaps"],
        )


def _step(call: dict[str, Any], site: dict[str, str], **rest: Any) -> Step:
    return Step(Call(**call), Site(**site), **rest)


def lineage(slot: int, parents: dict[int, tuple[int, int]]) -> list[int]:
    """The slot, the one that it is a view of, and so on down to the base tensor."""
    chain = [slot]
    while chain[-1] in parents:
        chain.append(parents[chain[-1]][0])
    return chain
