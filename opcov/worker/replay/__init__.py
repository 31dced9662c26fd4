"""The whole-model check on recorded calls: a Graph run again on the backend with its real weights,
to find the faults that lie between calls or need the model's own values.
"""
