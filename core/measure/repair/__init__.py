"""Refitting the kept blocks of a pruned model to stand in for the dropped ones. docs/methods.md has the method."""
