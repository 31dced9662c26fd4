"""A first look at a case that compiles nothing, to find the cases that are worth running first.

Tracing a lowering shows that it is missing, raises, or gives another shape or dtype. It may also
raise only because the values are not known, so what it shows is never a verdict.
"""

from opcov.calls.arguments import short_name, tensors_in
from opcov.records.jobs import TraceJob
from opcov.worker.backend import Backend
from opcov.worker.judge.size_reduction import reduced
from opcov.worker.judge.structure import NARROWED
from opcov.worker.trial import Trial


def looks_wrong(backend: Backend, job: TraceJob) -> bool:
    case, adapter = job.case, backend.adapter
    if not adapter.shows_lookups or case.unchecked or backend.converts(case.call):
        return False
    try:
        trial = Trial.of(reduced(case) or case)
        program, expected = backend.program(trial), tensors_in(trial.run())
    except Exception:
        return True
    narrowed = NARROWED if adapter.narrows else {}
    forms = {(tuple(t.shape), short_name(narrowed.get(t.dtype, t.dtype))) for t in expected}
    return program is not None and not forms <= set(program.results)
