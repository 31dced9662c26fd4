"""The blockers that a model check finds, for faults that no one call explains."""

from collections.abc import Iterable

from opcov.calls.aten_names import label
from opcov.calls.graph import Step
from opcov.records.traces import Site
from opcov.records.verdicts import Cause, Finding, Lowering, Outcome
from opcov.worker.model.route_comparison import Report

# A call's name and where the model makes it.
Place = tuple[str, Site]


def place_of(step: Step) -> Place:
    return step.call.op, step.site


def in_program(
    name: str, site: str, report: Report, route: str, advice: str, calls: Iterable[Place] = ()
) -> list[Finding]:
    """The model's own Python is at fault. Its source is the user's line."""
    lowering = Lowering(f"program:{name}:{site}", name, site or None, "program")
    cause = Cause(lowering, outcome_of(report), f"through {route}: {report.text}", advice)
    return [Finding(cause, *place) for place in list(calls) or [(name, Site(source=site))]]


def in_subgraph(
    calls: Iterable[Place], report: Report, route: str, context: str, name: str | None = None
) -> list[Finding]:
    """The backend is at fault. Models that fail in the same calls share the blocker."""
    places = list(calls)
    name = name or " + ".join(label(op) for op, _ in places)
    source = next((site.source for _, site in reversed(places) if site.source), None)
    lowering = Lowering(f"subgraph:{name}", name, source, "subgraph")
    cause = Cause(lowering, outcome_of(report), f"through {route}, {context}: {report.text}")
    return [Finding(cause, *place) for place in places or [(name, Site())]]


def outcome_of(report: Report) -> Outcome:
    return "error" if report.error else "wrong"
