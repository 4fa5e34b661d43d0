"""Merges. `lineup` finds each weight's partners in the other models; `methods` say what to make of them."""
