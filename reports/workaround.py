"""workaround.py, which makes blocked models give right results on torchax today."""

from importlib.resources import files

from opcov.errors import printable
from opcov.reports.layout import Layout

_HEAD = '''\
"""Import this before running a model, to work around the torchax blockers that opcov found.

Each entry of CURES made its blocker's failing calls pass. A detour copies tensors to the CPU and
back, so it is slow and does not work under jax.jit. NOT_CURED lists what still fails.
"""
'''
_TAIL = """
for kind, name in CURES:
    register(torchax, kind, name)
if NOT_CURED:
    warnings.warn("this workaround does not cure " + "; ".join(NOT_CURED), stacklevel=2)
"""


def workaround(layout: Layout) -> str | None:
    """The file's text, for the first torchax in the run."""
    names = (info["name"] for info in layout.document["backends"])
    backend = next((name for name in names if name.partition("@")[0] == "torchax"), None)
    if backend is None:
        return None
    cures, not_cured = dict[str, tuple[str, str]](), {}
    for row in layout.document["ranking"]:
        if row["backend"] != backend:
            continue
        if cure := layout.guidance.get((backend, row["id"]), {}).get("cure"):
            cures |= {op: (cure["kind"], op) for op in cure["ops"]}
        else:
            not_cured[row["id"]] = printable(f"{row['op']}: {row['advice'] or row['detail']}")
    helpers = files("opcov.backends").joinpath("cures.py").read_text(encoding="utf-8")
    helpers = helpers.partition("\n")[2].replace(
        "import functools\n", "import functools\nimport warnings\n"
    )
    tables = [
        f"{name} = [\n" + "".join(f"    {entry!r},\n" for entry in entries) + "]\n"
        for name, entries in (("CURES", cures.values()), ("NOT_CURED", not_cured.values()))
    ]
    # torchax registers its nms only if torchvision came first, and the cure needs the op too.
    needs_vision = any(op.startswith("torchvision.") for op in cures)
    imports = ("import torchvision\n" if needs_vision else "") + "import torchax\n"
    return "\n".join((_HEAD + helpers + "\n", imports, *tables)) + _TAIL
