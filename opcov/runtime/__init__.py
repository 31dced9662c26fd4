"""Where work runs: a fork server for each interpreter, pools of workers that may crash or hang, a
Dask cluster, and the environments that hold the backends. It carries jobs without knowing what
they ask.
"""
