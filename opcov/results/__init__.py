"""From verdicts to a run, and from runs to answers: each model's blockers, the order of fixes,
what-ifs, differences, merged shards and op coverage. Nothing here prints.
"""
