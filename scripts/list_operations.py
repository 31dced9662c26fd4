"""Rewrite the allow-list of operation names from the installed torch.

Read the diff before committing it: every name in the list can be called from a trace file.
"""

import inspect
import re
import textwrap
from pathlib import Path

import torch

TARGET = Path(__file__).parent.parent / "opcov" / "calls" / "operations.txt"
HEADER = "# The operations that a trace may name. Written by scripts/list_operations.py.\n"

# Ops that reach files, raw memory or global state, and helpers that are no tensor operations.
DENIED = re.compile(
    r"from_file|print|^set_?$|set_data|record_stream|^_backward$|retain|requires_grad|pin_memory"
    r"|_unsafe_(?!view|index$)|_unsafe$|_reshape_alias|resize_output|storage|plan_cache|^_test_"
    r"|cudnn|miopen|mkldnn|fbgemm|_mps|^_nested|^_sparse|_assert|^sym_|^_foo|^_make_d"
    r"|torch_function|^_get_|^_verify|^_check|^_no_grad|^_canonical|^_none_or|^_mha_|^calculate_"
)
# Python-level calls that have no aten op of the same name.
PYTHON_ONLY = """
    tensor as_tensor asarray unravel_index new new_tensor type cpu numpy tolist
    bfloat16 bool byte cdouble cfloat char double float half int long short
    T H data shape ndim ndimension numel nelement dim
    __getitem__ __setitem__ __contains__ __len__ __reversed__ __array__
    __bool__ __int__ __float__ __complex__ __index__ __invert__ __pos__
    __eq__ __ne__ __floordiv__ __ifloordiv__ __imod__ __idiv__ __pow__ __ipow__
    __rsub__ __rtruediv__ __rfloordiv__ __rmod__ __rpow__ __rmatmul__ __rlshift__ __rrshift__
    __rand__ __ror__ __rxor__
"""


def names() -> set[str]:
    found = set(PYTHON_ONLY.split()) | set(torch.functional.__all__)
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten" and "Tensor" in str(torch._C._get_schema(f"aten::{name}", overload)):
            found.add(name)
    for module in (torch.nn.functional, torch.nn.init, torch.linalg, torch.fft, torch.special):
        for name, value in vars(module).items():
            own = inspect.isfunction(value) and value.__module__ == module.__name__
            if (own or inspect.isbuiltin(value)) and not name.startswith("_"):
                found.add(name)
    return {name for name in found if not DENIED.search(name)}


if __name__ == "__main__":
    TARGET.write_text(HEADER + textwrap.fill(" ".join(sorted(names())), 100) + "\n")
