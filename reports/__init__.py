"""Showing results to people and programs: the terminal summary, CSV tables, guides, the page and
the gate's reports. All of it is made from records, so it needs neither torch nor a backend.
"""
