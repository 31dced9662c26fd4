"""A model's error by layer, as the words and the plot in text that go into its guide."""

import math
from collections.abc import Iterator, Sequence

from opcov.errors import printable
from opcov.records.verdicts import LayerError
from opcov.reports.markdown import code

_COLUMNS = 40


def caption(layers: Sequence[LayerError]) -> str:
    """As Markdown. The page shows it too."""
    text = (
        "The relative error of each layer's output, in the order in which they end, beside the "
        "error that rounding alone makes on the CPU."
    )
    if onset := next((each for each in layers if each.is_onset), None):
        return f"{text} It starts to grow at {code(onset.module)}."
    return text


def decades(layers: Sequence[LayerError]) -> tuple[int, int]:
    """The powers of ten between which all that is not zero lies."""
    sizes = [size for each in layers for size in (each.error, each.rounding) if 0 < size < math.inf]
    low = math.floor(math.log10(max(min(sizes, default=1e-7), 1e-12)))
    return low, max(math.ceil(math.log10(max(sizes, default=1))), low + 1)


def plot(layers: Sequence[LayerError]) -> str:
    return "\n".join(_lines(layers))


def _lines(layers: Sequence[LayerError]) -> Iterator[str]:
    low, high = decades(layers)
    names = [printable(each.module) for each in layers]
    width = max(map(len, (*names, "layer")))

    def column(size: float) -> int:
        share = (math.log10(size) - low) / (high - low) if size > 0 else 0
        return round(min(max(share, 0), 1) * (_COLUMNS - 1))

    axis = f"1e{low}".ljust(_COLUMNS - len(f"1e{high}")) + f"1e{high}"
    yield f"{'layer':{width}}  {'error':>7}  {'rounding':>8}  {axis}"
    for name, each in zip(names, layers, strict=True):
        track = ["=" if at < column(each.error) else " " for at in range(_COLUMNS)]
        track[column(each.rounding)] = "|"
        track[column(each.error)] = "#"
        row = f"{name:{width}}  {each.error:7.0e}  {each.rounding:8.0e}  {''.join(track)}"
        yield (row + " <- starts here" * each.is_onset).rstrip()
    yield ""
    yield "# the backend's error    | the CPU's rounding error"
