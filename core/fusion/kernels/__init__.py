"""Loops for numba, each beside the step that runs it. Importing a module compiles it, and gives its `fused`.

Kernels do what the plain steps do, in the same order, so that they round the same. Whatever is rare is left to those.
numba widens integers to 64 bits, which halves the lanes, so every result is cast back.
"""
