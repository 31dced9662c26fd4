"""Sparing XLA the compiling of a program for each shape, with the same results to the last bit."""
