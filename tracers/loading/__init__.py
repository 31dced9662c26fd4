"""Building the model behind a target: from a user's Python, a model library or PyTorch's OpInfo.
This runs the user's code, so it runs only in a subprocess.
"""
