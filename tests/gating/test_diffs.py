"""What a diff of Python or C++ comes to: changed statements, their constants, and ops."""

import pytest

from opcov.gate.by_diff import cpp_diff
from opcov.gate.by_diff.python_diff import constants_of, diff_of, spans_of
from opcov.records.gate import Constants, entering, whole_line
from opcov.worker.gate.coverage import watching

SOURCE = '''\
import jax
LIMIT = 1

def clip(x, dim):
  """Clips."""
  if dim < 0:
    dim += 1
  return x
'''
CPP = """\
namespace torch_xla {
XLATensorPtr cumsum(XLATensorPtr x) { return MakeNode<CumSum>(x); }
XlaOpVector CumSum::Lower(Context* c) const {
  return BuildScan(c, "{");  // A remark.
}
XlaOp BuildScan(Context* c) {
  return One(c);
}
XlaOp Unused() { return 1; }
at::Tensor XLANativeFunctions::cumsum(const at::Tensor& self) {
  return tensor_methods::cumsum(self);
}
PTXLA_UNARY_OP(Sin, at::aten::sin, xla::Sin);
at::Tensor XLANativeFunctions::flip(const at::Tensor& self, int n) { return n; }
at::Tensor XLANativeFunctions::flip(const at::Tensor& self) { return self; }
}
"""


def diff(old, new):
    return diff_of({"p/a.py": SOURCE.encode()}, {"p/a.py": SOURCE.replace(old, new).encode()})


def missed(old, new, *calls):
    """The changed lines that these calls of `clip` leave out, as stretches."""
    found, scope = diff(old, new), {}
    with watching("/build", spans_of(found.changed)) as executed:
        exec(
            compile(SOURCE.replace(old, new).removeprefix("import jax"), "/build/p/a.py", "exec"),
            scope,
        )
        for arguments in calls:
            scope["clip"](*arguments)
    return [(stretch[0].line, stretch[-1].last) for stretch in found.unexecuted(executed)]


@pytest.mark.parametrize(
    ("old", "new"), [("Clips.", "Cuts."), ("return x", "return (\n x)  # Why.")]
)
def test_comments_and_layout_are_no_change(old, new):
    assert not diff(old, new)


def test_an_annotation_and_an_empty_file_are_changes_with_no_statement_to_run():
    for found in (diff("x, dim", "x, dim: Undefined"), diff_of({}, {"p/__init__.py": b""})):
        assert found and not found.changed


def test_adjacent_lines_that_never_ran_are_one_stretch():
    new = "  if x:\n    a = 1\n    # Why.\n    b = 2\n  y = x\n  return y"
    assert missed("  return x", new, (0, 0)) == [(9, 11)]
    assert missed("  return x", new, (1, 0)) == []


@pytest.mark.parametrize(
    "new",
    [
        "  if x > 9:\n    raise ValueError(x)\n  return x",
        "  if x > 9:\n    why = str(x)\n    raise ValueError(why)\n  return x",
        "  if x > 9:  # pragma: no cover\n    x = 1\n    x = 2\n  return x",
        "  if x < 9:\n    pass\n  else:  # pragma: no cover\n    x = 1\n  return x",
        "  try:\n    return x\n  except KeyError as error:\n    raise ValueError from error",
        "  return x\ndef other():\n  raise NotImplementedError",
    ],
)
def test_a_raise_and_marked_code_are_excused(new):
    assert missed("  return x", new, (0, 0)) == []


@pytest.mark.parametrize(
    ("new", "lines"),
    [
        ("  if x > 9:\n    x = '# pragma: no cover'\n  return x", (9, 9)),
        ("  if x > 9:\n    if dim:\n      return 1\n    raise ValueError\n  return x", (9, 10)),
        ("  return x if x < 9 else 0", (8, 8)),
        ("  return x + (1 if x > 9 else 0)", (8, 8)),
        ("  return x\ndef other(y=1):\n  return y", (9, 10)),
        ("  return x\nTABLE = {1: lambda y: y}", (9, 9)),
    ],
)
def test_nothing_else_is(new, lines):
    assert missed("  return x", new, (0, 0)) == [lines]


def test_a_constant_has_run_once_something_has_read_it():
    old, new = (f"N = {n}\ndef f():\n  return N\n".encode() for n in (1, 2))
    found = diff_of({"a.py": old}, {"a.py": new})
    assert found.unexecuted({whole_line("a.py", 1), entering("a.py", 2)})
    assert not found.unexecuted({whole_line("a.py", 3)})


def test_a_deleted_statement_needs_a_case_that_would_have_run_it():
    assert [each.line for each in diff("  if dim < 0:\n    dim += 1\n", "").beside_deletions] == [6]
    old = b"def f(x):\n  if x:\n    a = 1\n    b = 2\n  return x\n"
    (neighbour,) = diff_of(
        {"a.py": old}, {"a.py": old.replace(b"    b = 2\n", b"")}
    ).beside_deletions
    assert neighbour.line == 3


def test_a_library_setting_may_bear_on_anything():
    assert [each.configures for each in diff("LIMIT = 1", "jax.config.update()").changed] == [True]
    assert [each.configures for each in diff("LIMIT = 1", "LIMIT = 2").changed] == [False]


def test_the_constants_of_a_change_are_its_own_and_those_of_its_conditions():
    old = "MOST = 1 << 12\ndef f(x, how):\n  if x.ndim > 5 and how == 'sum':\n    return x\n"
    new = old.replace("return x", "return x.astype(jnp.float16)[: 2 * MOST] * 1e-3")
    found = diff_of({"a.py": old.encode()}, {"a.py": new.encode()})
    expected = Constants((8192, 1e-3, 5), ("float16",), ("sum",))
    assert constants_of(found.changed, found.deleted) == expected


def cpp(old, new):
    return cpp_diff.diff_of(*({"x/a.cpp": text.encode()} for text in (CPP, CPP.replace(old, new))))


def test_a_cpp_diff_leads_to_its_ops():
    assert cpp("One(c)", "Two(c)") == cpp_diff.CppDiff({"aten.cumsum": "x/a.cpp:7"})
    assert cpp("return self;", "return {};") == cpp_diff.CppDiff({"aten.flip": "x/a.cpp:15"})
    assert cpp("return 1", "return 2") == cpp_diff.CppDiff(strays=[("x/a.cpp", 9, 9)])
    assert not cpp("A remark", "Another")


def test_a_macro_line_and_a_deleted_overload_are_changes():
    assert cpp("xla::Sin)", "xla::Cos)")
    overload = next(line for line in CPP.splitlines() if "int n" in line)
    assert list(cpp(overload, "").ops) == ["aten.flip"]
