"""The live run: the real module on the backend beside the CPU, by each route of a mode. It finds
what no single call shows, in the Python between the calls and in what moving, compiling or
differentiating a module does to it, and says which line of the model to change.
"""
