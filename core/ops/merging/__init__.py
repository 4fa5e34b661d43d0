"""Merges. `lineup` finds each weight's partners in the other models; the rest say what to make of them."""
