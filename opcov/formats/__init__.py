"""Traces, run.json, baselines and weights on disk. Each has one reader, which validates it, holds
it to its limits and migrates its older versions, so that the rest of opcov sees only well-formed
records.
"""
