"""Missing and corrected lowerings for torchax, written as torchax writes its own.

Nothing imports these files. `lowering_library` reads them, and copies single functions
into a patch or into workaround.py. A function goes where its decorator says: `op` into
jaten.py, `register_function` into jtorch.py, and `method_of` into those classes. One
that has the name of a function of torchax's takes that function's place.
"""
