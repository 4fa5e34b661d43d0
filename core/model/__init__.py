"""A model as a wire carries it: promised tensors, and what their names and shapes tell."""
