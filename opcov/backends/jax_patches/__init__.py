"""Fixes for torchax and torch_xla2, as edits to their source in their own style."""
