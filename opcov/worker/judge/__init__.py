"""One case in, one verdict out. It computes the CPU and float64 references, picks the rule of the
call's family, compares the backend's result by it, and blames a failure on one piece of the
backend.
"""
