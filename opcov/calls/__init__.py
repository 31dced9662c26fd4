"""Turning torch calls into data and back. Shared by tracers and workers."""
