"""From targets to traces. `targets` resolves what users name, and `job` runs in a process of its
own to load a model, record its calls and cut them into cases. It knows no backend.
"""
