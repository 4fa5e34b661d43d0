"""Dropping blocks from a stack, and keeping the model's description in step."""
