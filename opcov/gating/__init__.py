"""Whether a change to a backend may be merged. It sets one build's verdicts against a baseline or
another build, runs what differs again, and sorts the differences into regressions and
improvements. That starts in `gate`.

Against a git ref it starts in `aimed`, and picks its own cases: `diffs` and `aims` find the ops
that changed, a `Lane` makes cases for each, and a `Contest` puts them to both builds.
"""
