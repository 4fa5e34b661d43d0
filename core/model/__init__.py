"""The state dict, its lazy tensors, and what their names and shapes tell about the model."""
