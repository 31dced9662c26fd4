"""Showing a run to people and programs."""
