"""Watching a model's torch calls as it runs, and steering some of them.

A call is steered when its result must not depend on the backend: a known blocker, a random draw,
or a call with several right answers. The CPU leads and notes each such result. The backend
follows, taking those results in place of its own, and what the calls were given is compared.
"""

import contextlib
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from opcov.backends.base import Adapter, InnerCall
from opcov.calls import batching, operations
from opcov.calls.arguments import tensors_in
from opcov.calls.signatures import signature
from opcov.records.names import base_name
from opcov.records.verdicts import Lowering
from opcov.tracers.recording.sites import current_frames, source_line
from opcov.worker.judge.structure import same_values

# Random calls that pass a gradient on, and that draw nothing once their rate is zero.
_HAS_RATE = re.compile(r"dropout|attention|lstm|gru|rnn_|rrelu")
_NO_RATE = {"p": 0.0, "dropout_p": 0.0, "dropout": 0.0, "training": False}
_NOVEL_CALLS = 40
RESEEDED = "the reseeded draw at "


@dataclass
class Noted:
    """What a steered call left on the CPU."""

    result: Any
    # By position among its tensors: the values that it wrote, and which outputs are those tensors.
    written: dict[int, torch.Tensor]
    returned: dict[int, int]


@dataclass
class Log:
    # By signature, in order, where each call was first made.
    sites: dict[str, str] = field(default_factory=dict)
    # For each random draw: its signature, and the state of the generator before it.
    draws: list[tuple[str, bytes]] = field(default_factory=list)
    noted: dict[str, list[Noted]] = field(default_factory=lambda: defaultdict(list))
    # Pairs of draws, by number, that are equal because the model reseeded between them.
    repeats: list[tuple[int, int]] = field(default_factory=list)
    # The calls that only this run made, with their arguments on the CPU.
    novel: list[InnerCall] = field(default_factory=list)
    # The name of the call that an exception came out of, and whether `forward` returned.
    raised_in: str | None = None
    finished: bool = False


class Watcher(TorchFunctionMode):
    """With `steered`, even if it is empty, random draws are steered too."""

    def __init__(self, steered: Collection[str] | None, foreign: Collection[str]) -> None:
        super().__init__()
        self.log = Log()
        # What steered calls were given, to be compared like outputs.
        self.seen: dict[str, torch.Tensor] = {}
        self._steered = steered
        self._foreign = foreign
        self._drawn: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or getattr(func, "__name__", "") == "__get__":
            return func(*args, **kwargs)
        name = operations.name_of(func)
        key = signature(name, args, kwargs)
        if key not in self.log.sites:
            self.log.sites[key] = source_line(current_frames(), self._foreign)
            self._meet(key, func, args, kwargs)
        try:
            return self._call(key, func, args, kwargs)
        except Exception:
            self.log.raised_in = key
            raise

    def _meet(self, key: str, func: Any, args: Any, kwargs: Any) -> None:
        pass

    def _call(self, key: str, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def _is_steered(self, key: str) -> bool:
        return key in (self._steered or ()) and batching.current_levels() == ()

    def _steer(self, key: str, noted: Noted, given: list[torch.Tensor], place: Any) -> Any:
        for position, tensor in enumerate(given if self._is_steered(key) else ()):
            # What a call overwrites may be uninitialised.
            if position not in noted.written or not tensor.is_floating_point():
                what = f"the input of {key.partition(' ')[0]} at {self.log.sites[key]}"
                self.seen[f"{what} #{len(self.seen)}"] = tensor.detach().clone()
        with torch.no_grad():
            for position, values in noted.written.items():
                given[position].copy_(place(values, None))
        positions = itertools.count()

        def output(tensor: torch.Tensor) -> torch.Tensor:
            at = next(positions)
            return given[noted.returned[at]] if at in noted.returned else place(tensor, at)

        return tree_map_only(torch.Tensor, output, noted.result)

    def _compare_draws(self, repeats: Iterable[tuple[int, int]]) -> None:
        for first, second in (pair for pair in repeats if pair[1] == len(self._drawn) - 1):
            (_, one), (site, other) = self._drawn[first], self._drawn[second]
            self.seen[f"{RESEEDED}{site} #{second}"] = one != other


class Leader(Watcher):
    """On the CPU. `random` are the calls that an earlier run saw draw."""

    def __init__(
        self, steered: Collection[str] | None, foreign: Collection[str], random: Collection[str]
    ) -> None:
        super().__init__(steered, foreign)
        self._random = random

    def _call(self, key: str, func: Any, args: Any, kwargs: Any) -> Any:
        given, before = tensors_in((args, kwargs)), _random_state(args, kwargs)
        may_draw = self._steered is not None and key in self._random
        if self._is_steered(key) or (may_draw and batching.current_levels() == ()):
            noted = _note(func, args, kwargs)
        else:
            noted, result = None, func(*args, **kwargs)
        drew = _random_state(args, kwargs) != before
        self.log.draws += [(key, before)] * drew
        if noted is None:
            return result
        if drew:
            self._note_draw(key, noted)
            if _HAS_RATE.search(key.partition(" ")[0]):
                return _without_noise(func, args, kwargs)
        elif not self._is_steered(key):
            return func(*args, **kwargs)
        self.log.noted[key].append(noted)
        return self._steer(key, noted, given, lambda tensor, _: tensor.clone())

    def _note_draw(self, key: str, noted: Noted) -> None:
        (values, *_), number = tensors_in(noted.result), len(self._drawn)
        for earlier, draw in enumerate(self.log.draws[:-1][:number]):
            if draw == self.log.draws[-1] and torch.equal(self._drawn[earlier][1], values):
                self.log.repeats.append((earlier, number))
                break
        self._drawn.append((self.log.sites[key], values))
        self._compare_draws(self.log.repeats)


class Follower(Watcher):
    """On the backend. `beat` is told of each line that is reached."""

    def __init__(
        self,
        steered: Collection[str] | None,
        foreign: Collection[str],
        lead: Log,
        adapter: Adapter,
        beat: Callable[[str], None],
        keeps_novel: bool,
    ) -> None:
        super().__init__(steered, foreign)
        self._lead, self._adapter, self._beat, self._keeps_novel = lead, adapter, beat, keeps_novel
        self._random = {key for key, _ in lead.draws} if steered is not None else set()
        self._queues = {key: deque(noted) for key, noted in lead.noted.items()}

    def _meet(self, key: str, func: Any, args: Any, kwargs: Any) -> None:
        if not self._keeps_novel or key in self._lead.sites or len(self.log.novel) >= _NOVEL_CALLS:
            return
        if batching.current_levels() == () and any(map(self._adapter.owns, tensors_in(args))):
            name = operations.name_of(func)
            with contextlib.suppress(Exception):
                operations.resolve(name)
                on_cpu = self._adapter.to_host((args, kwargs))
                self.log.novel.append(InnerCall(Lowering(key, name), func, *on_cpu))

    def _call(self, key: str, func: Any, args: Any, kwargs: Any) -> Any:
        self._beat(self.log.sites[key])
        name, given = key.partition(" ")[0], tensors_in((args, kwargs))
        if key in self._random and batching.current_levels() == ():
            is_compared = any(len(self._drawn) in pair for pair in self._lead.repeats)
            copies = tree_map_only(torch.Tensor, torch.clone, args) if is_compared else None
            values = None if copies is None else tensors_in(func(*copies, **kwargs))[0]
            self._drawn.append((self.log.sites[key], values))
            self._compare_draws(self._lead.repeats)
            if _HAS_RATE.search(name):
                return _without_noise(func, args, kwargs)
        if not self._queues.get(key) or batching.current_levels() != ():
            return func(*args, **kwargs)
        device = torch.device(kwargs.get("device") or torch.get_default_device())
        is_placed = any(map(self._adapter.owns, given)) or device.type != "cpu"

        def place(tensor: torch.Tensor, position: int | None) -> torch.Tensor:
            is_lengths = position == 1 and base_name(name) in operations.HOST_LENGTHS
            moves = is_placed and not is_lengths
            return tensor.clone().to(self._adapter.device) if moves else tensor.clone()

        return self._steer(key, self._queues[key].popleft(), given, place)


def _note(func: Any, args: Any, kwargs: Any) -> Noted:
    """Make the call on copies, so that both sides can then take its effects in the same way."""
    given = tensors_in((args, kwargs))
    copies = {id(tensor): tensor.detach().clone() for tensor in given}
    args, kwargs = tree_map_only(torch.Tensor, lambda t: copies[id(t)], (args, kwargs))
    result, after = func(*args, **kwargs), [copies[id(tensor)] for tensor in given]
    written = {at: new for at, new in enumerate(after) if not same_values(given[at], new)}
    returned = {
        position: at
        for position, output in enumerate(tensors_in(result))
        for at, new in enumerate(after)
        if output is new
    }
    return Noted(tree_map_only(torch.Tensor, torch.detach, result), written, returned)


def _without_noise(func: Any, args: Any, kwargs: Any) -> Any:
    rates = (0.0 if isinstance(value, float) and 0 < value < 1 else value for value in args)
    return func(*rates, **{name: _NO_RATE.get(name, value) for name, value in kwargs.items()})


def _random_state(args: Any, kwargs: Any) -> bytes:
    own = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator))
    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        return next(own, torch.default_generator).get_state().numpy().tobytes()
