"""The calls of some models, with verdicts expected from a baseline or another build."""
