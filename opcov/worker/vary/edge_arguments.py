"""A call with one argument at a value that lowerings tend to forget. The CPU says what is valid."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from opcov.calls import operations, python_source
from opcov.records.cases import Call
from opcov.records.gate import Constants
from opcov.worker.trial import Trial
from opcov.worker.vary import trial_edits

_WORDS = (
    *("none", "tanh", "floor", "trunc", "sum", "mean", "prod", "amax", "amin", "add", "multiply"),
    *("left", "right", "constant", "reflect", "replicate", "circular", "nearest", "L", "U"),
)
_DTYPES = [
    {"dtype": name}
    for name in ("float32", "bfloat16", "float16", "int32", "int8", "uint8", "bool", "complex64")
]
# An argument may well be a size.
_LARGEST = 1 << 22
_NUMBERS = (0, 1, -1, 2, 0.5, -2.5)
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "generator", "requires_grad")
# What to try for a parameter that a call leaves out or sets to None, by its type in the schema.
_BY_TYPE: dict[str, list[Any]] = {
    "int": [0, 1, -1, 2],
    "float": [0.0, 0.25, 2.0],
    "number": list(_NUMBERS),
    "bool": [True, False],
    "str": list(_WORDS),
    "List[int]": [[0], [-1], [2], [2, 2]],
}


def arguments(
    trial: Trial, label: str, constants: Constants | None = None
) -> Iterator[tuple[str, Trial]]:
    """With `constants`, those are the values to try."""
    call = trial.call
    rank = next((tensor.dim() for tensor in trial.tensors.values()), 1)
    schema = getattr(operations.resolve(call.op), "_schema", None)
    types = {p.name: str(p.type) for p in schema.arguments} if schema else {}
    names = list(trial_edits.parameters(call, label))
    given: dict[int | str, Any] = dict([*enumerate(call.args), *call.kwargs.items()])
    for at, parameter in enumerate(schema.arguments if schema else ()):
        key = parameter.name if parameter.kwarg_only else at
        if key not in given and parameter.name not in given:
            given[key] = parameter.default_value
    for key, value in given.items():
        name = (
            key if isinstance(key, str) else names[key] if key < len(names) else f"argument {key}"
        )
        if name in _PLACEMENT or (key == 0 and call.inputs):
            continue
        kind = types.get(name, "")
        for other in (
            _named(name, value, kind, constants) if constants else _others(name, value, kind, rank)
        ):
            if repr(other) != repr(value):
                changed = _with_argument(call, key, other, given)
                yield f"{name}={python_source.argument(other)}", replace(trial, call=changed)


def by_keyword(trial: Trial, label: str) -> Iterator[tuple[str, Trial]]:
    """An override of a torch function gets its arguments as the model wrote them."""
    call, kept = trial.call, int(trial.call.op.startswith("torch.Tensor."))
    # What a schema calls `self`, a torch function calls `input`.
    names = ["input" if n == "self" else n for n in trial_edits.parameters(call, label)]
    if call.op.startswith("torch.") and kept < len(call.args) <= len(names):
        named = dict(zip(names[kept:], call.args[kept:], strict=False))
        changed = replace(call, args=call.args[:kept], kwargs=named | call.kwargs)
        yield "its arguments by keyword", replace(trial, call=changed)


def _with_argument(call: Call, key: int | str, value: Any, given: dict[int | str, Any]) -> Call:
    if isinstance(key, int):
        skipped = (given.get(at) for at in range(len(call.args), key + 1))
        call = replace(call, args=[*call.args, *skipped])
    return trial_edits.with_argument(call, key, value)


def _named(name: str, value: Any, kind: str, constants: Constants) -> list[Any]:
    whole = [m for n in constants.numbers if isinstance(n, int) for m in (n, n + 1, -n - 1)]
    whole = [number for number in whole if abs(number) <= _LARGEST]
    kind = kind.removeprefix("Optional[").removesuffix("]") if value is None else ""
    if name == "dtype":
        return [{"dtype": dtype} for dtype in constants.dtypes]
    match value, kind:
        case bool(), _:
            return []
        case (str(), _) | (None, "str"):
            return list(constants.words)
        case (int(), _) | (None, "int"):
            return whole
        case (float(), _) | (None, "float" | "number"):
            # A constant such as `1 << 63` is soon beyond what an integer argument can hold.
            numbers = (n if abs(n) <= _LARGEST else float(n) for n in constants.numbers)
            return [factor * number for number in numbers for factor in (1, 2, 0.5, -2)]
        case (({"tuple": [*items, int()]} | [*items, int()]), _):
            return [[*items, number] for number in whole if number > 0]
    return []


def _others(name: str, value: Any, kind: str, rank: int) -> list[Any]:
    absent = [None] if kind.startswith("Optional") else []
    kind = kind.removeprefix("Optional[").removesuffix("]") if absent else kind
    is_axis = "dim" in name or "axis" in name
    if name == "dtype":
        return [*_DTYPES, None]
    match value:
        case {"tensor": _}:
            return absent or ([2, -3, 2.5] if name in ("other", "exponent") else [])
        case None:
            return _BY_TYPE.get(kind, [])
        case bool():
            return [not value, *absent]
        case str():
            return [*_WORDS, *absent]
        case int() if is_axis:
            return [*dict.fromkeys((-1, 0, rank - 1, -rank, 1, -2)), *absent]
        case int() if kind in ("", "int"):
            return [*dict.fromkeys((0, 1, -1, -2, value + 1, -value, 100)), *absent]
        case int() | float() | {"float": _}:
            return [*_NUMBERS, {"float": "inf"}, *absent]
        case {"tuple": list(items)} | list(items) if all(type(item) is int for item in items):
            return [*_other_lists(items, rank if is_axis else 0), *absent]
    return absent


def _other_lists(items: list[int], rank: int) -> list[list[int]]:
    if rank:
        return [[item % rank - rank for item in items], items[::-1], [], [-1], [0, -1]]
    if not items:
        return [[2], [2, 2]]
    first, *rest = items
    unequal = [[first + 1, *rest], [*items[:-1], items[-1] + 1], [-1, *rest]]
    return [*unequal, [0] * len(items), [-item for item in items], [first], []]
