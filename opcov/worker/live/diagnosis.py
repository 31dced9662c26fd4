"""From a live failure that no call explains to the line of the model, and what to change there."""

import contextlib
import inspect
import linecache
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opcov.backends.routes import Route, Routes
from opcov.calls.arguments import tensors_in
from opcov.calls.labels import label
from opcov.calls.nesting import with_tensors
from opcov.errors import one_line
from opcov.records.names import base_name, without_overload
from opcov.records.verdicts import Finding, Outcome
from opcov.records.wholes import program_finding
from opcov.tracers.recording.sites import frames_of, source_line
from opcov.worker.judge.blame import NARROWING_ADVICE
from opcov.worker.live.running import AGAIN, Repair, Runner, Twist
from opcov.worker.live.trials import Failure, Report, Trials
from opcov.worker.live.values import GRADIENT

# For an exception: a pattern in its text or the line that raised it, a name, and the way out.
_IDIOMS = (
    (
        r"is not a valid JAX type|not a valid JAX",
        "a value that JAX cannot carry",
        "Take and return only tensors in tuples, lists and dicts (in transformers, "
        "return_dict=False and use_cache=False), or register the class as a JAX pytree.",
    ),
    (
        r"Tracer\w*Error|ConcretizationTypeError",
        "Python that reads a traced value",
        "Keep branches, shapes and Python numbers independent of tensors' values, or move this "
        "out of the traced function.",
    ),
    (
        r"[Uu]ninitialized|in_features inferred|Lazy",
        "a lazy module",
        "Call the module once on the CPU before moving it, so that its lazy layers get weights.",
    ),
    (r"__format__", "formatting a tensor", "Format `tensor.item()` in place of the tensor."),
    (r"deepcopy|cannot pickle", "copying a tensor", "Use `.clone()`, or copy before moving."),
    (
        r"(Float|Long|Double|Half|Int|Byte|Bool)Tensor",
        "a legacy tensor type",
        "Use `.dtype` and `.to(dtype)`: the types such as torch.FloatTensor mean the CPU.",
    ),
    (
        r"only do math within",
        "a call outside the backend's context",
        "Enter the backend's environment in each thread that touches its tensors.",
    ),
    (r"inference|version_counter", "inference mode", "Use torch.no_grad() in its place."),
    (
        r"checkpoint",
        "torch.utils.checkpoint",
        "Use the backend's own checkpoint function, or turn checkpointing off.",
    ),
    (
        r"does not require grad|\.backward\(",
        "backward()",
        "Take gradients in the backend's own way: it does not serve this use of autograd.",
    ),
)
_CUSTOM = "Give this custom op a kernel for the backend, or write it with PyTorch's own ops."
_ELSE = "Change this line: it runs on the CPU, and raises once the module is on the backend."


class Diagnosis:
    def __init__(self, runner: Runner, trials: Trials, routes: Routes, route: Route) -> None:
        self._runner, self._trials, self._routes, self._route = runner, trials, routes, route
        self._module = runner.subject.module

    def findings(self, report: Report, twist: Twist) -> Iterator[Finding]:
        """A suspicion about moving the module is tested, by making the change and running again."""
        failure = report.failure
        assert failure is not None
        for repair, name, attribute, advice in (*self._ties(), *self._leftovers()):
            repaired = replace(twist, repair=_both(twist.repair, repair))
            again = self._trials.run(self._route, repaired)
            if again.failure and (again.failure.text == failure.text or again.failure.error):
                continue
            yield self._finding(failure, name, self._line_naming(attribute), advice)
            if again.failure is None:
                return
            report, failure, twist = again, again.failure, repaired
        if self._routes.adapter.narrows:
            with self._routes.adapter.widened():
                is_cured = self._trials.run(self._route, twist).failure is None
            if is_cured:
                site = self._site(report)
                yield self._finding(failure, "64-bit types", site, NARROWING_ADVICE)
                return
        yield self._finding(failure, *self._describe(report))

    def _describe(self, report: Report) -> tuple[str, str, str]:
        """A name, a site and the advice."""
        failure, site = report.failure, self._site(report)
        assert failure is not None
        if failure.error:
            return self._describe_error(failure.error, report, site)
        if failure.draw is not None:
            advice = (
                "Draw the noise outside the module and pass it in, or use the backend's own seed "
                "and random key: torch's generator does not govern it here."
            )
            return "random draws", failure.draw, advice
        if failure.name.startswith(GRADIENT) and (custom := self._custom_gradient(report)):
            advice = (
                f"{self._route.name} does not run it. Get the same gradient from plain ops and "
                "`.detach()`, or change the gradients after the step."
            )
            return *custom, advice
        if failure.name.endswith("afterwards"):
            attribute = failure.name.split("`")[1]
            advice = f"Return the new value of `{attribute}` from `forward`, and store it outside."
            return "a lost update", self._line_naming(attribute, last=True), advice
        if failure.name.startswith(AGAIN):
            advice = "Pass what changes between calls as an input: Python runs only while tracing."
            return "Python state", site, advice
        hooks = (*self._module._forward_pre_hooks.values(), *self._module._forward_hooks.values())
        if hooks and self._route is not self._routes.eager:
            advice = "Call this from `forward`: the route skips the outermost module's hooks."
            return "a forward hook", _defined_at(hooks[0]), advice
        if self._branch(report):
            advice = "The model makes other calls from here than on the CPU. Make both ways agree."
            return "another branch", site, advice
        advice = "Each call is right alone. Look for state that moving the module does not carry."
        return "the whole module", site, advice

    def _describe_error(
        self, error: BaseException, report: Report, site: str
    ) -> tuple[str, str, str]:
        frames = frames_of(error)
        files = " ".join(Path(file).name for file, _ in frames)
        own = next((f for f in frames if source_line([f], self._runner.foreign) == site), ("", 0))
        clues = f"{one_line(error)} {linecache.getline(*own)} {files}"
        op = (report.log.raised_in or "torch.").partition(" ")[0]
        if not op.startswith(("torch.", "aten.")):
            return without_overload(op), site, _CUSTOM
        for pattern, name, advice in _IDIOMS:
            if re.search(pattern, clues):
                return name, site, advice
        if report.log.raised_in not in (None, *report.lead.sites):
            advice = "The model makes this call only on the backend. Take the CPU's way there too."
            return label(op), site, advice
        return type(error).__name__, site, _ELSE

    def _site(self, report: Report) -> str:
        error = report.failure and report.failure.error
        raised = source_line(frames_of(error), self._runner.foreign) if error else ""
        # Moving the module is no line of the model.
        raised = raised if report.log.sites or not raised.startswith("torch/") else ""
        return raised or self._branch(report) or _defined_at(type(self._module).forward)

    def _branch(self, report: Report) -> str:
        """The line of the first call that only one side made, of those that a watcher can see."""
        sides = (report.log.sites, report.lead.sites) if report.log.finished else ({}, {})
        alone = (
            site
            for own, other in (sides, sides[::-1])
            for key, site in own.items()
            if key not in other and base_name(key.partition(" ")[0]) not in self._runner.own_methods
        )
        return next(alone, "")

    def _ties(self) -> Iterator[tuple[Repair, str, str, str]]:
        owners: dict[int, str] = {}
        tied = {
            name: first
            for name, tensor in _registered(self._module)
            if (first := owners.setdefault(id(tensor), name)) != name
            and _holder(self._module, name)[0] is not _holder(self._module, first)[0]
        }

        def repair(module: torch.nn.Module) -> None:
            for name, first in tied.items():
                setattr(*_holder(module, name), getattr(*_holder(module, first)))

        for name, first in list(tied.items())[:1]:
            others = f", and likewise {len(tied) - 1} more" * (len(tied) > 1)
            advice = f"Re-tie `{name}` after moving the module: set it to `{first}` again{others}."
            yield repair, "tied weights", name, advice

    def _leftovers(self) -> Iterator[tuple[Repair, str, str, str]]:
        """Tensors in plain attributes, which `to` leaves where they are."""
        names = [
            f"{path}.{key}".lstrip(".")
            for path, layer in self._module.named_modules()
            for key, value in vars(layer).items()
            if key not in vars(torch.nn.Module()) and tensors_in(value)
        ]

        def repair(module: torch.nn.Module) -> None:
            for holder, key in (_holder(module, name) for name in names):
                moved = [(t, t.to(self._routes.device)) for t in tensors_in(vars(holder)[key])]
                vars(holder)[key] = with_tensors(vars(holder)[key], moved)

        for name in names[:1]:
            advice = (
                f"Register `{name}` as a buffer or a parameter, or build it after moving the "
                "module: `to` leaves a plain attribute on the CPU."
            )
            yield repair, "a tensor left on the CPU", name, advice

    def _custom_gradient(self, report: Report) -> tuple[str, str] | None:
        for key, site in report.lead.sites.items():
            if base_name(key.partition(" ")[0]) == "register_hook":
                return "a gradient hook", site
        holders = (*self._module.modules(), *self._module.parameters())
        kinds = ("_backward_hooks", "_backward_pre_hooks")
        for hooks in filter(None, (getattr(h, kind, None) for h in holders for kind in kinds)):
            return "a gradient hook", _defined_at(next(iter(hooks.values())))
        for function in self._runner.functions:
            return f"{function.__name__}.backward", _defined_at(function.backward)
        return None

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

    def _finding(self, failure: Failure, name: str, site: str, advice: str) -> Finding:
        outcome: Outcome = "error" if failure.error else "wrong"
        return program_finding(
            name, site, outcome, f"through {self._route.name}: {failure.text}", advice
        )


def _both(first: Repair | None, second: Repair) -> Repair:
    def repair(module: torch.nn.Module) -> None:
        for each in filter(None, (first, second)):
            each(module)

    return repair


def _registered(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def _holder(module: torch.nn.Module, name: str) -> tuple[torch.nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute


def _defined_at(function: Any) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return source_line([(code.co_filename, code.co_firstlineno)]) if code else ""
