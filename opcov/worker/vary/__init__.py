"""Making other valid calls from one call, for `--probe`, the gate's plans and regression tests.

`cases` is the way in. It asks the other files for variations, and keeps those that the CPU takes.
"""
