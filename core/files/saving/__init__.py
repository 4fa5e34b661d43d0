"""Sinks: the only code that moves data. Each pulls the whole graph through the engine in one pass."""
