"""Recording a whole program that names no model: a script under `opcov run`, or a block under
`opcov.record`. It works out what would be on the backend, serves requests for CUDA on the CPU,
and cuts loops short once their steps bring nothing new.
"""
