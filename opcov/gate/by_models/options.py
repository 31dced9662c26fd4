"""The options that a baseline remembers, so that its path is all that CI needs."""

from dataclasses import replace

from opcov.errors import OpcovError
from opcov.formats.baseline import Baseline, options_of, with_option
from opcov.records.modes import in_order
from opcov.records.options import Scope


def completed(given: Scope, modes: tuple[str, ...], recorded: Scope, may_differ: bool) -> Scope:
    """The options as given, and the baseline's for the rest. `modes` are those that were named."""
    own, kept = options_of(given), options_of(recorded)
    differing = [name for name, value in own.items() if name != "op" and kept.get(name) != value]
    differing += ["mode"] * any(mode not in recorded.modes for mode in modes)
    if differing and not may_differ:
        raise OpcovError(
            f"The baseline was not recorded with this --{differing[0]}. "
            "Leave it out, or record the whole baseline again with --update."
        )
    wanted = (*modes, *recorded.modes) if may_differ else modes or recorded.modes
    scope = replace(recorded, modes=in_order(wanted or given.modes))
    for name, values in own.items():
        scope = with_option(scope, name, values)
    return scope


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
