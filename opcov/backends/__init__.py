"""The backends that opcov knows, and the only place that names them. Each has a descriptor, which
imports no torch and serves the main process, and an adapter, which loads only in workers.
"""
