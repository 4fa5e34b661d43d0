"""Errors, reports, wording and source files: what every other folder uses."""
