"""TorchBench (pytorch/benchmark): its bundled traces, and tracing it from a checkout."""
