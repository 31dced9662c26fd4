"""The gate: baselines, what has changed since one, and whether that may be merged."""
