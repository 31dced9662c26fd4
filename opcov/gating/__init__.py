"""Whether a change to a backend may be merged. It sets one build's verdicts against a baseline or
another build, runs what differs again, and sorts the differences into regressions and
improvements.
"""
