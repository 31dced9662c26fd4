"""Keeping what a user's script writes away from the user's files.

`session` sets a sandbox up for one command. `overlay` builds a copy-on-write view of the whole file
tree. Where the system refuses that, `landlock` makes the tree read-only, and `working_copy` gives
the script a folder to write in. `launcher` takes a process inside.
"""
