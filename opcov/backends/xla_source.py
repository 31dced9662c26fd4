"""Finding a lowering in a source checkout of torch_xla, whose wheel holds only binaries."""

import re
from pathlib import Path

from opcov.errors import OpcovError

_ENTRY_POINTS = "torch_xla/csrc/aten_xla_type.cpp"
_GENERATED = "torch_xla/csrc/ops/ops_lower_fn.cpp"


class XlaSource:
    def __init__(self, checkout: Path) -> None:
        try:
            self._texts = {
                name: (checkout / name).read_text(encoding="utf-8")
                for name in (_ENTRY_POINTS, _GENERATED)
            }
        except OSError as error:
            raise OpcovError(
                f"Cannot read {error.filename}. Give --xla-source a checkout of pytorch/xla."
            ) from None

    def locate(self, blocker: str) -> str | None:
        """`file:line` for a blocker id such as `xla::cumsum`."""
        if not blocker.startswith("xla::"):
            return None
        name = re.escape(blocker.removeprefix("xla::"))
        # Generated ops get a class named after the op and its overload.
        patterns = {
            _ENTRY_POINTS: rf"(\S.* )?XLANativeFunctions::{name}(_|_symint)?\(",
            _GENERATED: rf"(?i)\S.* {name.replace('_', '')}(Tensor|Scalar|Dim)?::Lower\(",
        }
        for file, pattern in patterns.items():
            for number, line in enumerate(self._texts[file].splitlines(), start=1):
                if re.match(pattern, line):
                    return f"{file}:{number}"
        return None
