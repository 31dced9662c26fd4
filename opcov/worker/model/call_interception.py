"""Watching a program's torch calls as it runs, and steering some of them.

A call is steered when its result must not depend on the backend: a known blocker, a random draw,
or a choice. One run on the CPU leads, and notes each such result as a cue. Every other run takes
the cues in place of its own results, and exposes what the calls were given, to be compared.
"""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from opcov.backends.base import Adapter, InnerCall
from opcov.calls import operations, vmap_levels
from opcov.calls.arguments import REFUSALS, tensors_in
from opcov.calls.call_keys import op_of, signature
from opcov.records.op_groups import HAS_A_RATE
from opcov.records.op_names import base_name
from opcov.records.verdicts import Lowering
from opcov.tracers.recording.call_sites import current_frames, is_opcovs, source_line
from opcov.worker.judge.structure import same_values
from opcov.worker.model import discontinuous_ops
from opcov.worker.model.layer_errors import Taps
from opcov.worker.model.result_keys import Key, Role
from opcov.worker.trial import HALVES, is_inexact

# Random calls that pass a gradient on, and that draw nothing once their rate is zero.
_NO_RATE = {"p": 0.0, "dropout_p": 0.0, "dropout": 0.0, "training": False}
_NOVEL_CALLS = 40


@dataclass(frozen=True)
class Steering:
    """Calls, by their signatures."""

    # These are not made on the backend at all.
    avoided: frozenset[str] = frozenset()
    draws: frozenset[str] = frozenset()
    choices: frozenset[str] = frozenset()

    def __contains__(self, key: str) -> bool:
        return key in self.avoided or key in self.draws or key in self.choices

    def __bool__(self) -> bool:
        return bool(self.avoided or self.draws or self.choices)


@dataclass
class Cue:
    """What a steered call left on the CPU."""

    result: Any
    # By position among its tensors: the values that it wrote, and which outputs are those tensors.
    written: dict[int, torch.Tensor]
    returned: dict[int, int]
    # Makes the call on other tensors.
    redo: Callable[[list[torch.Tensor]], list[torch.Tensor]]
    # Set if it gives values with their indices.
    axis: int | None = None
    # For a draw, the state in which it left the CPU's generator.
    generator: torch.Tensor | None = None


@dataclass
class Cues:
    calls: dict[str, list[Cue]] = field(default_factory=lambda: defaultdict(list))
    # Pairs of draws, by number, that are equal because the model reseeded between them.
    repeats: list[tuple[int, int]] = field(default_factory=list)
    draws: int = 0


@dataclass
class Log:
    # By signature, in order, where each call was first made.
    sites: dict[str, str] = field(default_factory=dict)
    # On the CPU: each random draw with the state of the generator before it, the choices, the half
    # floats that were computed in, and by signature the floats that calls made.
    draws: list[tuple[str, bytes]] = field(default_factory=list)
    choices: set[str] = field(default_factory=set)
    halves: set[torch.dtype] = field(default_factory=set)
    sizes: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    # While layers are tapped: the signature and line of each call of the first run, in order.
    sequence: list[tuple[str, str]] = field(default_factory=list)
    # The calls that only this run made, with their arguments on the CPU.
    novel: list[InnerCall] = field(default_factory=list)
    # The signature of the call that an exception came out of, and whether `forward` returned.
    raised_in: str | None = None
    finished: bool = False
    # It drew other noise than the cues hold.
    strayed: bool = False


class Watcher(TorchFunctionMode):
    """On the CPU. Without cues it leads, and makes them in the program's first run."""

    def __init__(
        self,
        steering: Steering,
        cues: Cues | None,
        taps: Taps,
        foreign: Collection[str],
        differentiates: bool,
    ) -> None:
        super().__init__()
        self.log, self.cues, self.taps = Log(), cues or Cues(), taps
        self.steering, self._foreign, self._differentiates = steering, foreign, differentiates
        self.is_leading = self._is_surveying = cues is None
        self._turns = Counter[str]()
        self._drawn: list[Any] = []
        taps.count_calls = self.log.sequence.__len__

    def begin(self) -> None:
        """Before each run of the program."""
        self._turns.clear()
        self._drawn.clear()
        self.taps.begin()

    def end(self) -> None:
        if self.is_leading:
            self.cues.draws = len(self._drawn)
        self.log.strayed |= not self.log.finished and len(self._drawn) != self.cues.draws
        self.log.finished, self.is_leading, self.taps.is_open = True, False, False

    @property
    def wanted(self) -> set[str]:
        steering = self.steering
        return {*steering.avoided, *steering.draws, *steering.choices, *self.taps.calls}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or getattr(func, "__name__", "") == "__get__":
            return func(*args, **kwargs)
        if self.taps.is_busy:
            return func(*args, **kwargs)
        key = signature(operations.name_of(func), args, kwargs)
        if key not in self.log.sites:
            self.log.sites[key] = source_line(current_frames(), self._foreign)
            self._meet(key, func, args, kwargs)
        is_batched = vmap_levels.current_levels() != ()
        call = self._steer if key in self.steering and not is_batched else self._call
        try:
            result = call(key, func, args, kwargs)
        except Exception:
            self.log.raised_in = key
            raise
        if key in self.taps.calls and not is_batched:
            self.taps.take_result(key, result)
        is_noted = self.taps.layers and not self.log.finished
        if is_noted and (tensors_in(result) or key.startswith(operations.SET_ITEM)):
            self._note_in_sequence(key)
        return result

    def _note_in_sequence(self, key: str) -> None:
        caller = [next(frame for frame in current_frames() if not is_opcovs(frame[0]))]
        # The backend's own methods make calls too, which are no part of the model.
        if source_line(caller, self._foreign) == source_line(caller):
            self.log.sequence.append((key, source_line(current_frames(), self._foreign)))

    def _meet(self, key: str, func: Any, args: Any, kwargs: Any) -> None:
        pass

    def _call(self, key: str, func: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_surveying:
            return func(*args, **kwargs)
        before = _random_state(args, kwargs)
        result = func(*args, **kwargs)
        given, made, log = tensors_in((args, kwargs)), tensors_in(result), self.log
        if _random_state(args, kwargs) != before:
            log.draws.append((key, before))
        elif discontinuous_ops.is_choice(op_of(key), given, made, self._differentiates):
            log.choices.add(key)
        log.halves.update(t.dtype for t in made if t.dtype in HALVES)
        floats = [t for t in made if is_inexact(t) and not torch.nn.parameter.is_lazy(t)]
        if floats and self.is_leading:
            log.sizes[key].append(sum(t.numel() for t in floats))
        return result

    def _steer(self, key: str, func: Any, args: Any, kwargs: Any) -> Any:
        op, given, turn = op_of(key), tensors_in((args, kwargs)), self._turns[key]
        self._turns[key] += 1
        is_draw, cues = key in self.steering.draws, self.cues.calls[key]
        if self.is_leading:
            before = _random_state(args, kwargs)
            cues.append(_cue(func, args, kwargs))
            self.log.draws += [(key, before)] * is_draw
            cues[-1].generator = torch.default_generator.get_state() if is_draw else None
        if is_draw:
            self._follow_draw(key, func, args, kwargs)
            if turn < len(cues) and (state := cues[turn].generator) is not None:
                # What a script then draws on the host, such as its next batch, stays the same.
                torch.default_generator.set_state(state)
            if op in HAS_A_RATE and key not in self.steering.avoided:
                return _without_noise(func, args, kwargs)
        if turn >= len(cues):
            self.log.strayed |= is_draw
            return func(*args, **kwargs)
        cue, own = cues[turn], list[torch.Tensor]()
        is_choice = not (is_draw or key in self.steering.avoided)
        for position, tensor in enumerate(given):
            # What a call overwrites may be uninitialised, and a factory reads only the shape.
            is_kept = not (is_draw or tensor.is_floating_point())
            is_read = is_choice or is_kept or position not in cue.written
            if is_read and not base_name(op).endswith("_like"):
                self._expose("given", key, turn, position, tensor)
        if is_choice and not cue.written:
            own = tensors_in(func(*args, **kwargs))
        is_placed = self._is_placed(given, kwargs)
        if own and cue.axis is not None and self._differentiates:
            # The gradient must go to the elements that the CPU chose.
            indices = self._place(tensors_in(cue.result)[1], is_placed)
            own[0] = discontinuous_ops.selected(given[0], cue.axis, indices)
        with torch.no_grad():
            for position, values in cue.written.items():
                given[position].copy_(self._place(values, is_placed))
        positions = itertools.count()

        def output(led: torch.Tensor) -> torch.Tensor:
            at = next(positions)
            if at in cue.returned:
                return given[cue.returned[at]]
            if at < len(own):
                is_smooth = is_inexact(led) and not discontinuous_ops.jumps_in_floats(
                    op, self._differentiates
                )
                if is_smooth and own[at].shape == led.shape:
                    return own[at]
                self._expose("chosen", key, turn, at, own[at])
                # What follows may refuse the dtype in which the backend gives its choice.
                led = led.to(own[at].dtype)
            is_lengths = at == 1 and base_name(op) in operations.HOST_LENGTHS
            return self._place(led, is_placed and not is_lengths)

        return tree_map_only(torch.Tensor, output, cue.result)

    def _follow_draw(self, key: str, func: Any, args: Any, kwargs: Any) -> None:
        """A draw that repeats an earlier one on the CPU must do so on the backend too."""
        number, repeats, values = len(self._drawn), self.cues.repeats, None
        if self.is_leading:
            values = tensors_in(self.cues.calls[key][-1].result)[0]
            draws = (draw for draw in self.log.draws if draw[0] in self.steering.draws)
            *earlier, last = draws
            alike = (n for n, draw in enumerate(earlier) if draw == last)
            repeats += [(n, number) for n in alike if self._drawn[n].equal(values)][:1]
        elif key not in self.steering.avoided and any(number in pair for pair in repeats):
            values = tensors_in(func(*tree_map_only(torch.Tensor, torch.clone, args), **kwargs))[0]
        self._drawn.append(values)
        for first, second in repeats:
            if second == number and values is not None and self._drawn[first] is not None:
                self._expose("redrawn", key, number, 0, self._drawn[first] != values)

    def _expose(self, role: Role, key: str, turn: int, position: int, tensor: torch.Tensor) -> None:
        self.taps.expose(Key(role, key, turn, position), tensor)

    def _is_placed(self, given: list[torch.Tensor], kwargs: Any) -> bool:
        return False

    def _place(self, tensor: torch.Tensor, is_placed: bool) -> torch.Tensor:
        return tensor.clone()


@dataclass(frozen=True)
class Device:
    """What a watcher needs of the backend."""

    adapter: Adapter
    upload: Callable[[torch.Tensor], torch.Tensor]
    # It is told of each line that is reached.
    beat: Callable[[str], None]
    # The CPU's calls, if any others are to be kept as novel.
    usual: Collection[str] | None


class BackendWatcher(Watcher):
    def __init__(self, device: Device, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._device = device

    def _meet(self, key: str, func: Any, args: Any, kwargs: Any) -> None:
        usual, adapter = self._device.usual, self._device.adapter
        if usual is None or key in usual or len(self.log.novel) >= _NOVEL_CALLS:
            return
        if vmap_levels.current_levels() == () and any(map(adapter.owns, tensors_in(args))):
            name = operations.name_of(func)
            with contextlib.suppress(*REFUSALS, operations.UnknownOperation):
                operations.resolve(name)
                on_cpu = adapter.to_host((args, kwargs))
                self.log.novel.append(InnerCall(Lowering(key, name), func, *on_cpu))

    def _call(self, key: str, func: Any, args: Any, kwargs: Any) -> Any:
        self._device.beat(self.log.sites[key])
        return func(*args, **kwargs)

    def _is_placed(self, given: list[torch.Tensor], kwargs: Any) -> bool:
        device = torch.device(kwargs.get("device") or torch.get_default_device())
        return any(map(self._device.adapter.owns, given)) or device.type != "cpu"

    def _place(self, tensor: torch.Tensor, is_placed: bool) -> torch.Tensor:
        return self._device.upload(tensor.clone()) if is_placed else tensor.clone()


def _cue(func: Any, args: Any, kwargs: Any) -> Cue:
    """Make the call on copies, so that every run can then take its effects in the same way."""
    given = tensors_in((args, kwargs))
    dtypes = [tensor.dtype for tensor in given]
    places = {id(tensor): _Place(at) for at, tensor in enumerate(given)}
    template = tree_map_only(torch.Tensor, lambda t: places[id(t)], (args, kwargs))

    def call(tensors: list[torch.Tensor]) -> Any:
        args, kwargs = tree_map_only(_Place, lambda place: tensors[place.at], template)
        return func(*args, **kwargs)

    def redo(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return tensors_in(call([t.to(dtype) for t, dtype in zip(tensors, dtypes, strict=True)]))

    after = [tensor.detach().clone() for tensor in given]
    cue = Cue(call(after), {}, {}, redo)
    cue.written = {at: new for at, new in enumerate(after) if not same_values(given[at], new)}
    for position, output in enumerate(tensors_in(cue.result)):
        cue.returned.update((position, at) for at, new in enumerate(after) if output is new)
    cue.axis = discontinuous_ops.selection_axis(after, tensors_in(cue.result)) if after else None
    return replace(cue, result=tree_map_only(torch.Tensor, torch.detach, cue.result))


@dataclass(frozen=True)
class _Place:
    at: int


def _without_noise(func: Any, args: Any, kwargs: Any) -> Any:
    rates = (0.0 if isinstance(value, float) and 0 < value < 1 else value for value in args)
    return func(*rates, **{name: _NO_RATE.get(name, value) for name, value in kwargs.items()})


def _random_state(args: Any, kwargs: Any) -> bytes:
    own = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator))
    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        return next(own, torch.default_generator).get_state().numpy().tobytes()
