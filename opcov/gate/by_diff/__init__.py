"""The cases that a diff calls for, run on the build before it and the build after it.

`run` reads the `checkout`, finds the `affected_ops`, and has the `runner` carry out their `plan`.
"""
