"""The model check: a whole program on the backend beside the CPU, by the route that its users take.

A `subject` is the user's module, or any part of its recorded calls (`replay`). `running` runs one
on either side, and `comparison` says right, wrong or not shown. `route_comparison` takes away what
would leave that undecided: random draws, near ties, and rounding that builds up over many layers.

`check` holds the order of the work. When a model is wrong and its calls are right, `lockstep` tries
each call on the real values, `minimise_subgraph` finds the few that fail together, and `advice`
reads what is left from the Python between them. `harmless_faults` finds the failing calls that
cannot matter.
"""
