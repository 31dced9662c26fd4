"""What a maintainer needs to act on a failure: the smallest call that shows it, what triggers it,
a standalone repro and test, a verified fix, and neighbouring calls that may fail too.
"""
