"""Sweeps: the values that people type, which of them made a result, and the names and recipes of their files."""
