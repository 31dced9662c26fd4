"""Torch calls as data and back: their names, arguments and input values, and the Graph that joins
them. Tracers write these and workers run them, so both sides agree on what a call means.
"""
