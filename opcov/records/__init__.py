"""What passes between the stages, as frozen records: cases, traces, verdicts, runs, options and
the table of modes. Standard library only, since workers load these under a backend's own
interpreter.
"""
