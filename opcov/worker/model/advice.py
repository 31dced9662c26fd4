"""From a live failure that the recorded calls do not have to its line, and what to change there.

The model's Python is blamed only on evidence: a change to it that cures the failure, calls that it
makes on one side alone, or an error that comes out of its own lines. All else is the backend's.
"""

import contextlib
import copy
import difflib
import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.utils.checkpoint

from opcov.backends.routes import Route
from opcov.calls.aten_names import label
from opcov.calls.call_keys import op_of
from opcov.calls.graph import Graph
from opcov.calls.operations import GET_ITEM
from opcov.records.op_names import base_name, without_overload
from opcov.records.traces import Site
from opcov.records.verdicts import Cause, Finding
from opcov.tracers.recording.call_sites import frames_of, source_line
from opcov.worker.judge.blame import NARROWING_ADVICE
from opcov.worker.model.findings import Place, in_program, in_subgraph, place_of
from opcov.worker.model.module_repairs import both, repairs_of
from opcov.worker.model.result_keys import Key
from opcov.worker.model.route_comparison import Growth, Report, Trials, changes
from opcov.worker.model.running import RunVariant
from opcov.worker.model.script.session import refuse_stale_optimizer
from opcov.worker.model.subject import Live

_CHECKPOINT = "Use the backend's own checkpoint function, or turn checkpointing off."
_AUTOGRAD = "Take gradients in the backend's own way: it does not serve this use of autograd."
# Services of Python and PyTorch that do more than call ops, and the way round each.
_SERVICES = (
    (torch.Tensor.__format__, "formatting a tensor", "Format `tensor.item()` in its place."),
    (copy.deepcopy, "copying a tensor", "Use `.clone()`, or copy before moving."),
    (torch.utils.checkpoint.checkpoint, "torch.utils.checkpoint", _CHECKPOINT),
    (torch.Tensor.backward, "backward()", _AUTOGRAD),
    (torch.autograd.grad, "torch.autograd.grad", _AUTOGRAD),
    (refuse_stale_optimizer, "a stale optimizer", "Make the optimizer after moving the model."),
)
_CUSTOM = "Give this custom op a kernel for the backend, or write it with PyTorch's own ops."
_ELSE = (
    "Change this line: it runs on the CPU and raises on the backend. Code that goes by a tensor's "
    "class, legacy type, device or thread does."
)
_BRANCH = "The model makes other calls here than on the CPU. Make both ways agree."
_TRACED = (
    "Keep branches, shapes and Python numbers independent of tensors' values, or move this out of "
    "the traced function."
)


class Advisor:
    def __init__(self, trials: Trials, graph: Graph, route: Route) -> None:
        self._trials, self._graph, self._route = trials, graph, route
        self._runner, self._routes = trials.runner, trials.runner.routes
        assert isinstance(trials.runner.subject, Live)
        self._module = trials.runner.subject.module

    def of_the_route(self, report: Report) -> list[Finding]:
        """What the route is known not to take, whatever calls the model makes."""
        if report.draw is not None:
            advice = (
                "Draw the noise outside the module and pass it in, or use the backend's own seed "
                "and random key: torch's generator does not govern it here."
            )
            return self._blame("random draws", report.draw, report, advice)
        if report.error is None:
            return []
        if any(map(torch.nn.parameter.is_lazy, self._module.parameters())):
            advice = (
                "Call the module once on the CPU before moving it, to give lazy layers weights."
            )
            return self._blame("a lazy module", self._site(report), report, advice)
        kind = self._trials.first.uncarried if self._runner.mode.compiles else None
        is_outside = report.log.finished or not report.log.sites
        if kind and is_outside and isinstance(report.error, TypeError):
            advice = (
                f"{kind} is no pytree. Take and return only tensors in tuples, lists and dicts (in "
                "transformers, return_dict=False and use_cache=False), or register the class."
            )
            return self._blame("a value that JAX cannot carry", self._site(report), report, advice)
        return []

    def findings(
        self, report: Report, variant: RunVariant, growth: Growth | None
    ) -> Iterator[Finding]:
        """A suspicion about moving the module is tested, by making the change and running again."""
        for repair in repairs_of(self._module, self._routes.device):
            repaired = replace(variant, repair=both(variant.repair, repair.edit))
            again = self._trials.run(self._route, repaired)
            if again.grade != "right" and (again.error or _wrong(again) >= _wrong(report)):
                continue
            line = self._line_naming(repair.attribute)
            yield from self._blame(repair.name, line, report, repair.advice)
            if again.grade != "wrong":
                return
            report, variant, growth = again, repaired, self._trials.growth(self._route, again)
        if report.error:
            yield from self._by_narrowing(report, variant) or self._of_error(report, report.error)
        else:
            yield from self._of_values(report, variant, growth)

    def _by_narrowing(self, report: Report, variant: RunVariant) -> list[Finding]:
        if not self._routes.adapter.narrows:
            return []
        with self._routes.adapter.widened():
            is_cured = self._trials.run(self._route, variant).grade == "right"
        return self._blame("64-bit types", self._site(report), report, NARROWING_ADVICE) * is_cured

    def _of_error(self, report: Report, error: BaseException) -> list[Finding]:
        site, raised_in = self._site(report), report.log.raised_in
        op = op_of(raised_in or "torch.")
        if view := self._routes.adapter.view_code_in(error):
            detail = f"through {self._route.name}, a view cannot be used: {report.text}"
            cause = Cause(replace(view, op=label(GET_ITEM)), "error", detail)
            return [Finding(cause, op if raised_in else GET_ITEM, Site(source=site))]
        if not op.startswith(("torch.", "aten.")):
            return self._blame(without_overload(op), site, report, _CUSTOM)
        if self._routes.reads_traced_value(error):
            return self._blame("Python that reads a traced value", site, report, _TRACED)
        codes = set(_codes(error))
        for function, name, advice in _SERVICES:
            if inspect.unwrap(function).__code__ in codes:
                return self._blame(name, site, report, advice)
        steps = [step for step in self._graph.steps if step.signature == raised_in]
        if any(step.call.grad == "inference" for step in steps):
            return self._blame("inference mode", site, report, "Use torch.no_grad() in its place.")
        if raised_in and raised_in not in report.lead.sites:
            advice = "The model makes this call only on the backend. Take the CPU's way there too."
            return self._blame(label(op), site, report, advice)
        if custom := self._custom_gradient(report):
            return custom
        innermost, *outer = map(self._is_in_model, frames_of(error))
        # What runs uncompiled, and raises somewhere inside the compiler, is the compiler's fault.
        if innermost or (any(outer) and not (self._runner.mode.compiles and self._runs_eagerly())):
            return self._blame(type(error).__name__, site, report, _ELSE)
        route, calls = self._route.name, map(place_of, steps[:1])
        return in_subgraph(calls, report, route, "the backend raises", None if steps else route)

    def _is_in_model(self, frame: tuple[str, int]) -> bool:
        """Whether it is in a file that defines one of the model's layers, or makes its calls."""
        forwards = (_defined_at(type(layer).forward) for layer in self._module.modules())
        files = {
            line.rpartition(":")[0] for line in (*forwards, *self._trials.first.log.sites.values())
        }
        return source_line([frame], self._runner.foreign).rpartition(":")[0] in files - {""}

    def _of_values(
        self, report: Report, variant: RunVariant, growth: Growth | None
    ) -> list[Finding]:
        keys, route = [each.key for each in report.differences], self._route
        is_backward = all(key.role == "gradient" for key in keys)
        if is_backward and (found := self._custom_gradient(report)):
            return found
        if route.watching != "calls" and not self._runs_eagerly():
            # Nothing can be watched inside torch.compile, and it is not what goes wrong.
            route, report = self._routes.eager, self._trials.run(self._routes.eager, variant)
            growth = None if report.error else self._trials.growth(route, report)
        is_watched = route.watching == "calls"
        return (
            (self._on_another_branch(report, growth) if growth and is_watched else [])
            or self._of_state(route, report, [key.name for key in keys if key.role == "state"])
            or (self._of_tracing(report, keys) if self._runner.mode.compiles and is_watched else [])
            or self._by_narrowing(report, variant)
            or self._in_context(route, report, growth)
        )

    def _of_state(self, route: Route, report: Report, names: list[str]) -> list[Finding]:
        for name in (name for name in names if name not in self._trials.first.changed):
            context = f"`{name}` does not keep its values, and PyTorch leaves it alone"
            return in_subgraph(self._touching(name)[:1], report, route.name, context, route.name)
        for name in names:
            calls = self._touching(name)[-1:]
            if route.watching != "calls":
                return in_subgraph(
                    calls, report, route.name, f"`{name}` is not updated", route.name
                )
            advice = f"Return the new value of `{name}` from `forward`, and store it outside."
            site = self._line_naming(name, last=True)
            return self._blame("a lost update", site, report, advice, calls)
        return []

    def _of_tracing(self, report: Report, keys: list[Key]) -> list[Finding]:
        """A route that traces `forward` once runs no Python after that, and none around it."""
        if all(key.run for key in keys) and changes(self._trials.first):
            advice = "Pass what changes between calls as an input: Python runs only while tracing."
            return self._blame("Python state", self._site(report), report, advice)
        for hook in (
            *self._module._forward_pre_hooks.values(),
            *self._module._forward_hooks.values(),
        ):
            advice = "Call this from `forward`: the route skips the outermost module's hooks."
            return self._blame("a forward hook", _defined_at(hook), report, advice)
        return []

    def _on_another_branch(self, report: Report, growth: Growth) -> list[Finding]:
        """The calls that only one side makes, between the last right layer and the first wrong."""
        cpu, backend = (
            [call for call in side if self._trials.is_steerable(op_of(call[0]))]
            for side in growth.calls
        )
        odd, matcher = [], difflib.SequenceMatcher(None, cpu, backend, autojunk=False)
        for tag, start, end, own_start, own_end in matcher.get_opcodes():
            odd += [*backend[own_start:own_end], *cpu[start:end]] if tag != "equal" else []
        calls = [(op_of(key), Site(growth.layer, at)) for key, at in dict.fromkeys(odd)]
        return self._blame("another branch", odd[0][1], report, _BRANCH, calls) if odd else []

    def _in_context(self, route: Route, report: Report, growth: Growth | None) -> list[Finding]:
        context = "only the real module shows it, and not its recorded calls"
        lines, layer = (dict(growth.calls[1]), growth.layer) if growth else ({}, "")
        among = frozenset(key for key in lines if self._trials.is_steerable(op_of(key)))
        if among and (wrong := self._trials.first_wrong_call(route, report, among)):
            call = (op_of(wrong.name), Site(layer, lines[wrong.name]))
            return in_subgraph([call], report, route.name, context)
        name = f"the layer {layer}" if layer else route.name
        return in_subgraph([(name, Site(layer))], report, route.name, context, name)

    def _runs_eagerly(self) -> bool:
        return self._trials.run(self._routes.eager, RunVariant()).grade != "wrong"

    def _touching(self, name: str) -> list[Place]:
        """The calls that make, read or write a weight or a buffer. Writes come last."""
        slot, steps = self._graph.state.get(name, -1), self._graph.steps
        reads = [step for step in steps if slot in step.call.inputs]
        writes = [step for step in steps if slot in (*step.writes, *step.call.outputs)]
        return list(map(place_of, reads + writes))

    def _site(self, report: Report) -> str:
        raised = source_line(frames_of(report.error), self._runner.foreign) if report.error else ""
        # Moving the module is no line of the model.
        raised = raised if report.log.sites or not raised.startswith("torch/") else ""
        return raised or _defined_at(type(self._module).forward)

    def _custom_gradient(self, report: Report) -> list[Finding]:
        """Python that runs in the backward pass, which no recorded call stands for."""
        sites = report.lead.sites.items()
        found = [("a gradient hook", site) for key, site in sites if _is_hook(key)]
        holders = (*self._module.modules(), *self._module.parameters())
        kinds = ("_backward_hooks", "_backward_pre_hooks")
        for hooks in filter(None, (getattr(h, kind, None) for h in holders for kind in kinds)):
            found.append(("a gradient hook", _defined_at(next(iter(hooks.values())))))
        found += (
            (f"{f.__name__}.backward", _defined_at(f.backward)) for f in self._runner.functions
        )
        advice = (
            f"{self._route.name} does not run it. Get the same gradient from plain ops and "
            "`.detach()`, or change the gradients after the step."
        )
        is_backward = self._runner.mode.differentiates and (not report.error or report.log.finished)
        return self._blame(*found[0], report, advice) if found and is_backward else []

    def _line_naming(self, attribute: str, last: bool = False) -> str:
        """Where the code of the module, or of a part on the way to it, mentions an attribute."""
        parts = attribute.split(".")
        for depth in range(len(parts)):
            kind = type(self._module.get_submodule(".".join(parts[:depth])))
            wanted = re.compile(rf"\.{re.escape('.'.join(parts[depth:]))}\b")
            for method in (kind.forward, kind.__init__)[:: 1 if last else -1]:
                with contextlib.suppress(OSError, TypeError):
                    lines, start = inspect.getsourcelines(method)
                    for number, line in enumerate(lines, start):
                        if wanted.search(line):
                            return source_line([(inspect.getfile(method), number)])
        return _defined_at(type(self._module).__init__)

    def _blame(
        self, name: str, site: str, report: Report, advice: str, calls: list[Place] | None = None
    ) -> list[Finding]:
        return in_program(name, site, report, self._route.name, advice, calls or ())


def _wrong(report: Report) -> set[Key | None]:
    return {each.key for each in report.differences} or {None}


def _codes(error: BaseException) -> Iterator[Any]:
    traceback = error.__traceback__
    while traceback:
        yield traceback.tb_frame.f_code
        traceback = traceback.tb_next


def _is_hook(signature: str) -> bool:
    return base_name(op_of(signature)) == "register_hook"


def _defined_at(function: Any) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return source_line([(code.co_filename, code.co_firstlineno)]) if code else ""
