"""Building a Graph while calls run on the CPU. Both tracers feed one builder."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from opcov.calls import operations, vmap_levels
from opcov.calls.arguments import BACKEND, BATCHED, CPU, Unsupported, encode, short_name, tensors_in
from opcov.calls.aten_names import label
from opcov.calls.call_keys import signature
from opcov.calls.dispatch_log import OpLog, storage_of
from opcov.calls.graph import Graph, Step
from opcov.calls.nested_tensors import reachable_tensors
from opcov.records.cases import Call
from opcov.records.op_names import base_name, without_overload
from opcov.records.traces import Site
from opcov.tracers.recording import large_models

OTHER_TRANSFORM = "calls under a torch.func transform other than vmap"
_IN_PLACE = re.compile(r".*[^_]_|__i(and|or|xor|lshift|rshift|mod|div|pow|floordiv)__")


class GraphBuilder:
    def __init__(self) -> None:
        self.graph = Graph()
        # Tensors that would be on the backend, with their slots once they have been used.
        self._device: Any = WeakIdKeyDictionary()
        # For each storage that a recorded call returned, the slots on it by their geometry.
        self._by_storage: Any = WeakIdKeyDictionary()
        self._reshaped: set[int] = set()
        self.slot_count = 0

    def place(self, tensor: torch.Tensor) -> None:
        """Count a tensor that no recorded call made as being on the backend."""
        self._device.setdefault(vmap_levels.unwrap(tensor)[0], None)

    def slots_of(self, value: Any) -> list[int]:
        """The slots of the tensors that can be reached from a value."""
        slots = (self._device.get(tensor) for tensor in reachable_tensors(value))
        return list(dict.fromkeys(slot for slot in slots if slot is not None))

    def is_placed(self, tensor: torch.Tensor) -> bool:
        return vmap_levels.unwrap(tensor)[0] in self._device

    def was_reshaped(self, tensor: torch.Tensor) -> bool:
        return self._device.get(tensor) in self._reshaped

    def place_if_alias(self, tensor: torch.Tensor) -> None:
        """Follow a backend tensor through wrapping that no mode sees, such as `Parameter(x)`."""
        slots = self._by_storage.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if slots:
            self._device[tensor] = slots.get(_geometry(tensor))
            if self._device[tensor] is None:
                self.gap("a view of unknown origin")

    def forget_since(self, calls: int, slots: int) -> None:
        """Keep only the first calls. What the others made or changed comes back as constants."""
        graph, changed = self.graph, set[int]()
        for step in reversed(graph.steps[calls:]):
            changed.update(step.writes, step.reshapes)
            changed.update(parent for view, parent in step.views if view in changed)
        del graph.steps[calls:]
        graph.constants = {slot: t for slot, t in graph.constants.items() if slot < slots}
        for each in (graph.host, graph.requires_grad, graph.inexact):
            each.difference_update(range(slots, self.slot_count))
        self._let_go(lambda slot: slot >= slots or slot in changed)

    def start_over(self, first_slot: int) -> None:
        self.graph, self.slot_count = Graph(), first_slot
        self._let_go(lambda slot: True)

    def _let_go(self, is_gone: Callable[[int], bool]) -> None:
        for tensor, slot in list(self._device.items()):
            if slot is not None and is_gone(slot):
                self._device[tensor] = None
        for storage, slots in list(self._by_storage.items()):
            if any(map(is_gone, slots.values())):
                del self._by_storage[storage]

    def gap(self, reason: str) -> None:
        if reason not in self.graph.gaps:
            self.graph.gaps.append(reason)

    def record(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        site: Site,
        to_host: bool = False,
    ) -> Any:
        """Run one call and add it to the graph. `to_host` says that its results are on the CPU."""
        inputs: dict[int, torch.Tensor] = {}
        slots_by_id: dict[int, int] = {}

        def slot_of(tensor: torch.Tensor) -> int:
            if not is_plain(tensor):
                raise Unsupported("sparse, quantized, nested and subclass tensors are not recorded")
            if id(tensor) not in slots_by_id:
                slots_by_id[id(tensor)] = self._slot(tensor)
                inputs[slots_by_id[id(tensor)]] = tensor
            return slots_by_id[id(tensor)]

        try:
            operations.resolve(name)
            encoded = [encode(arg, slot_of) for arg in args]
            encoded_kwargs = {key: encode(value, slot_of) for key, value in kwargs.items()}
        except (operations.UnknownOperation, Unsupported) as error:
            return self.record_unchecked(name, function, args, kwargs, site, str(error))

        step = Step(Call(name, encoded, encoded_kwargs, **_ambient_state()), site)
        step.signature = signature(name, args, kwargs)
        step.tracked = [slot for slot, tensor in inputs.items() if tensor.requires_grad]
        log = OpLog()
        result = self._run(function, args, kwargs, log)
        dispatched = (without_overload(str(dispatch.op)) for dispatch in log.dispatches)
        step.ops = list(dict.fromkeys((label(name, log.dispatches), *dispatched)))
        step.reads = to_host or any(dispatch.depends_on_data for dispatch in log.dispatches)
        if step.reads or isinstance(result, list | np.ndarray):
            self.graph.note_numbers(result)
        self._note_writes(step, inputs, log)
        in_place = bool(
            _IN_PLACE.fullmatch(base_name(name)) or kwargs.get("inplace") or step.writes
        )
        outputs: list[int | None] = []

        def register(returned: torch.Tensor) -> torch.Tensor:
            tensor, axes = vmap_levels.unwrap(returned)
            is_lengths = len(outputs) == 1 and base_name(name) in operations.HOST_LENGTHS
            if in_place and id(tensor) in slots_by_id:
                outputs.append(self._device.get(tensor))
                return returned
            tensor, slot = self._register(tensor, step, inputs, to_host or is_lengths)
            outputs.append(slot)
            return vmap_levels.wrap(tensor, axes)

        result = _map_tensors(register, result)
        step.call = replace(step.call, outputs=tuple(outputs))
        self.graph.steps.append(step)
        return result.copy() if isinstance(result, np.ndarray) else result

    def record_unchecked(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        site: Site,
        reason: str,
    ) -> Any:
        """Run a call that cannot be repeated. What it touches re-enters as constants."""
        beneath = (vmap_levels.unwrap(tensor)[0] for tensor in tensors_in((args, kwargs)))
        given = [tensor for tensor in beneath if self.is_placed(tensor) and is_plain(tensor)]
        call = Call(name, [{"tensor": self._slot(tensor)} for tensor in given])
        versions = [None if tensor.is_inference() else tensor._version for tensor in given]
        result = self._run(function, args, kwargs, None)
        for tensor, version in zip(given, versions, strict=True):
            if version is None or tensor._version != version:
                self._device[tensor] = None
        for tensor in tensors_in(result):
            self.place(tensor)
        self.graph.steps.append(Step(call, site, unchecked=reason))
        return result

    def finish(self, *visible: Any) -> Graph:
        """Close the graph. `visible` is what the caller can look at afterwards."""
        self.graph.results = self.slots_of(visible)
        return self.graph

    def _run(self, function: Callable[..., Any], args: Any, kwargs: Any, log: OpLog | None) -> Any:
        def for_cpu(value: Any) -> Any:
            if isinstance(value, torch.Generator):
                return torch.Generator().manual_seed(seed)
            return CPU if isinstance(value, torch.device) and value in (BACKEND, BATCHED) else value

        # A seed for each step lets a replay draw the same numbers.
        seed = len(self.graph.steps)
        torch.default_generator.manual_seed(seed)
        args, kwargs = map(for_cpu, args), {key: for_cpu(value) for key, value in kwargs.items()}
        if log is None:
            return function(*args, **kwargs)
        with log:
            return function(*args, **kwargs)

    def _note_writes(self, step: Step, inputs: dict[int, torch.Tensor], log: OpLog) -> None:
        if step.call.op == operations.SET_DATA:
            step.reshapes.append(next(iter(inputs)))
        for dispatch in log.dispatches:
            for _, target in dispatch.written:
                same = [slot for slot, tensor in inputs.items() if tensor is target]
                storage = storage_of(target)
                sharing = [slot for slot, t in inputs.items() if storage_of(t) == storage]
                changed = step.reshapes if dispatch.is_view else step.writes
                for slot in same if dispatch.is_view else (same or sharing)[:1]:
                    if slot not in changed:
                        changed.append(slot)
        self._reshaped.update(step.reshapes)

    def _register(
        self, tensor: torch.Tensor, step: Step, inputs: dict[int, torch.Tensor], host: bool
    ) -> tuple[torch.Tensor, int | None]:
        """Give an output its slot, as an object of its own so that the dataflow stays exact."""
        if not is_plain(tensor):
            if not host:
                self.place(tensor)
            return tensor, None
        storage = storage_of(tensor)
        parent = next((slot for slot, t in inputs.items() if storage_of(t) == storage), None)
        if parent is not None and host != (parent in self.graph.host):
            # Between real devices this would have been a copy.
            tensor, parent = tensor.clone(), None
        if host:
            return tensor, None
        if self.is_placed(tensor):
            tensor = torch.ops.aten.alias(tensor)
        slot = self._device[tensor] = self._new_slot(tensor)
        self._by_storage.setdefault(tensor.untyped_storage(), {})[_geometry(tensor)] = slot
        if parent is not None:
            step.views.append((slot, parent))
        return tensor, slot

    def _slot(self, tensor: torch.Tensor) -> int:
        if (known := self._device.get(tensor)) is not None:
            return known
        slot = self._new_slot(tensor)
        with torch.inference_mode(False):
            constant = tensor.detach()
            self.graph.constants[slot] = (
                constant if large_models.is_mapped(tensor) else constant.clone()
            )
        if tensor.requires_grad and tensor.is_leaf:
            self.graph.requires_grad.add(slot)
        if self.is_placed(tensor):
            self._device[tensor] = slot
        else:
            # Calls on host tensors are not recorded, so each use takes a fresh snapshot.
            self.graph.host.add(slot)
        return slot

    def _new_slot(self, tensor: torch.Tensor) -> int:
        if tensor.is_floating_point() or tensor.is_complex():
            self.graph.inexact.add(self.slot_count)
        self.slot_count += 1
        return self.slot_count - 1


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _ambient_state() -> dict[str, Any]:
    grad: Literal["off", "on", "inference"] = "on" if torch.is_grad_enabled() else "off"
    autocast = short_name(torch.get_autocast_dtype("cpu"))
    return {
        "grad": "inference" if torch.is_inference_mode_enabled() else grad,
        "autocast": autocast if torch.is_autocast_enabled("cpu") else None,
        "vmap": vmap_levels.current_levels(),
    }


def _map_tensors(change: Callable[[torch.Tensor], torch.Tensor], result: Any) -> Any:
    return tree_map_only(torch.Tensor, change, result) if tensors_in(result) else result


def is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and tensor.device.type == "cpu"
        and not (tensor.is_quantized or tensor.is_nested)
    )
