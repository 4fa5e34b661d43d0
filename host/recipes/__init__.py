"""The workflow inside a saved file: writing it, checking it and telling it in words."""
