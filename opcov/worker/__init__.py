"""What runs in a backend's own interpreter. `jobs` answers the main process, `backend` and `trial`
run one call, and the packages below judge, replay and explain. Only the standard library, torch,
NumPy and the backend may be imported here.
"""
