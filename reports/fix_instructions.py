"""How to fix a defect, in the Markdown that guides, patches and the page share."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

from opcov.backends.registry import describe
from opcov.records.guidance import Explanation, Remedy
from opcov.records.run import Fault
from opcov.reports.markdown import bullets, code, counted, listed, prose
from opcov.reports.run_layout import WORKAROUND, Defect, Layout


def fix_command(layout: Layout, defect: Defect) -> str:
    """An op's name stands for the first of its defects, and any other goes by its id."""
    op = defect.first.op
    words = ["opcov", "fix", op if layout.by_op[defect.backend, op] is defect else defect.id]
    if len(layout.run.backends) > 1:
        words += ["--backend", defect.backend]
    return shlex.join(words)


def check_command(layout: Layout, defect: Defect) -> str:
    """What decides whether the user's own edit is done."""
    commit = layout.run.backend(defect.backend).commit or "HEAD"
    return f"{fix_command(layout, defect)} --check {shlex.quote(commit.partition('+')[0])}"


def where_to_edit(defect: Defect) -> Iterator[str]:
    """Paragraphs on the place, and on what belongs there."""
    fault, remedy, descriptor = defect.first, defect.remedy, describe(defect.backend)
    if not defect.is_patchable:
        yield f"No lowering can fix this. {prose(fault.advice or '')}".strip()
        return
    modes = defaultdict(list)
    for row in (row for row in defect.rows if row.verdict != "missing"):
        modes[_place(defect, row)].append(row.mode)
    for place, own in modes.items():
        yield f"In {listed(dict.fromkeys(own))}: {place}" if len(modes) > 1 else place
    if remedy.suffices is not None and fault.verdict != "missing":
        yield (
            "With that piece alone replaced by a right one, the failing calls pass."
            if remedy.suffices
            else "Replacing that piece alone did not make every failing call pass, so expect more."
        )
    if remedy.schemas and fault.kind != "aliasing":
        yield "The op's schema:"
        yield bullets(map(code, remedy.schemas))
    if remedy.registration:
        yield remedy.registration
    elif fault.verdict == "missing":
        yield "Register a kernel for it with `torch.library.impl`."
    elif descriptor.files_hint and fault.kind != "subgraph":
        yield descriptor.files_hint
    if fault.kind == "aliasing":
        yield (
            "The result must share memory with its argument exactly when PyTorch's does. "
            f"{descriptor.view_hint}Or change the model to assign, as in `x[i] = y`."
        )


def _place(defect: Defect, fault: Fault) -> str:
    descriptor = describe(defect.backend)
    source = fault.source or (fault.id if descriptor.is_counter(fault.id) else None)
    if fault.kind == "subgraph":
        return (
            "No one lowering is at fault, and nor is the model. Look at how the backend fuses or "
            "compiles these calls, and at what it keeps between them."
        )
    if source is None and not descriptor.is_python:
        return f"This backend does not report where it implements {code(fault.op)}."
    if fault.id == "torch.no_grad":
        return (
            "The backend differentiates straight through `torch.no_grad()`. It must stop gradients "
            "while grad mode is off. Until then, call `.detach()` on the block's result."
        )
    if fault.id.startswith("program:"):
        return "No one lowering is at fault: the calls go wrong only when they run together."
    if source is None:
        return (
            f"No one lowering is at fault: PyTorch builds {code(fault.op)} from other calls, "
            "and that goes wrong on this backend. Give it a lowering of its own."
        )
    if descriptor.is_counter(source):
        return f"It runs {code(source)}. For `file:line`, give `--xla-source` a checkout."
    ops = next((piece.ops for piece in defect.remedy.pieces if piece.source == source), ())
    if not ops or fault.op in ops:
        what = "override" if fault.kind == "override" else "lowering"
        return f"Edit the {what} at {code(source)}."
    what = "override" if ops[0].startswith("torch.") else "lowering"
    return f"Edit the {what} of {listed(ops)} at {code(source)}, which serves {code(fault.op)}."


def known_cures(remedy: Remedy) -> Iterator[str]:
    """What made the failing calls pass. A detour is a stopgap, and is never called a fix."""
    count, cure = remedy.verified_on, remedy.cure
    calls = "the failing call" if count == 1 else counted(count, "failing call")
    tried = f"**A candidate fix**, which makes {calls} pass and has not been through the gate:"
    if remedy.fix:
        yield f"{tried} {prose(remedy.fix.summary)}."
    elif cure and cure.kind == "twin":
        op = listed(cure.ops)
        yield f"{tried} run the out-of-place twin of {op}, and copy the result."
    elif cure and cure.kind == "decomposition":
        entry = code(f"torch._decomp.decomposition_table[torch.ops.{cure.ops[0]}]")
        parts = f" It comes down to {listed(cure.parts)}." * bool(cure.parts)
        yield f"{tried} {entry}.{parts}"
    if cure and cure.kind == "lowering":
        yield f"If you cannot patch the backend, `{WORKAROUND}` registers opcov's lowering for you."
    if cure and cure.kind == "detour":
        op = listed(cure.ops)
        yield f"Until it is fixed, `{WORKAROUND}` runs {op} on the CPU, which makes {calls} pass."


def about_the_repro(defect: Defect, found: Explanation | None, has_cases: bool) -> str:
    if defect.private_repro:
        return (
            "Only the model's own values show this, so the repro is a file apart: "
            f"{code(defect.private_repro)} in the output folder. It holds those values. "
            "Do not commit it."
        )
    if found is None or not found.repro:
        reason = "guides were turned off" if has_cases else "only the whole model shows this"
        reason = code(found.obstacle) if found else reason
        return f"There is none, because {reason}. Run `opcov check` again to test a fix."
    text = "opcov ran it and saw it exit 1. It exits 0 once this is fixed."
    if found.fooled_by:
        stubs = prose(" or ".join(found.fooled_by))
        text += f" A stub that returns {stubs} also passes it, as that is right for these inputs."
    return text
