"""Modes."""

# The modes that are on by default.
MODES = ("eager", "export")
ALL_MODES = (*MODES, "jit", "train")
