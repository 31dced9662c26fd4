"""From targets to verdicts, in the main process. It has the models traced, selects the cases that
a run asks for, and hands those, the whole models and the searches for repros to a backend's
workers.
"""
