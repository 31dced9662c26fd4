"""From a Graph to its distinct cases. It replays the Graph on the CPU, merges like calls, thins
long families of them, and gives each case the views and values that it needs to stand alone.
"""
