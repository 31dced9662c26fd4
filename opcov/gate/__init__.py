"""Whether a change to a backend may be merged.

Cases are chosen `by_diff` or `by_models`, and each becomes a `Comparison` of what was expected
with what was found. The `policy` says what that amounts to, and `group_findings` makes the
`result`.
"""
