"""The options that a baseline remembers, so that its path is all that CI needs."""

from dataclasses import replace

from opcov.errors import OpcovError
from opcov.formats.baseline import Baseline
from opcov.records.backends import Settings
from opcov.records.modes import ALL_MODES, MODES
from opcov.records.options import Options, parse_dtype

_NAMES = ("dtype", "full-size", "import", "matmul-precision", "op", "probe", "samples", "x64")


def words_of(options: Options) -> dict[str, tuple[str, ...]]:
    """The options that are set, by the names of their flags."""
    settings = options.settings
    flags = {"x64": settings.x64, "probe": options.probe, "full-size": options.full_size}
    values = {
        "dtype": options.dtype,
        "samples": options.samples,
        "matmul-precision": settings.matmul_precision,
    }
    words: dict[str, tuple[str, ...]] = {name: () for name, is_on in flags.items() if is_on}
    words |= {name: (str(value),) for name, value in values.items() if value}
    return words | ({"import": settings.imports} if settings.imports else {})


def completed(
    given: Options, modes: tuple[str, ...], baseline: Baseline, may_differ: bool
) -> Options:
    """The options as given, and the baseline's for the rest. `modes` are those that were named."""
    own = words_of(given)
    differing = [name for name, value in own.items() if baseline.options.get(name) != value]
    differing += ["mode"] * any(mode not in baseline.modes for mode in modes)
    if differing and not may_differ:
        raise OpcovError(
            f"The baseline was not recorded with this --{differing[0]}. "
            "Leave it out, or record the whole baseline again with --update."
        )
    words = baseline.options | own
    try:
        first = {name: values[0] for name, values in words.items() if values}
        if words.keys() - set(_NAMES):
            raise ValueError
        samples = int(first["samples"]) if "samples" in words else None
    except (KeyError, ValueError):
        raise OpcovError(
            "The baseline is damaged: an `option` line is not understood. Restore it."
        ) from None
    wanted = (*modes, *baseline.modes) if may_differ else modes or baseline.modes
    return replace(
        given,
        modes=tuple(mode for mode in ALL_MODES if mode in (wanted or MODES)),
        settings=Settings("x64" in words, first.get("matmul-precision"), words.get("import", ())),
        dtype=parse_dtype(first.get("dtype")),
        samples=samples,
        probe="probe" in words,
        full_size="full-size" in words,
        ops=given.ops or words.get("op", ()),
    )


def backends_to_run(given: list[str], baseline: Baseline, may_differ: bool) -> list[str]:
    """Those given, each with its interpreter. An update also runs the baseline's others."""
    names = [text.partition("@")[0] for text in given]
    if len(set(names)) < len(names):
        raise OpcovError(
            "A baseline holds one build of each backend. To compare two, use --against."
        )
    if not may_differ and (unknown := [name for name in names if name not in baseline.backends]):
        raise OpcovError(
            f"The baseline is for {', '.join(baseline.backends)}, not {unknown[0]}. "
            "Add that backend with --update, or give another baseline."
        )
    others = [name for name in baseline.backends if name not in names]
    return [*given, *others] if may_differ or not given else given
