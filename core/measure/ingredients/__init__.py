"""Finding out which other models a model is made of, from samples of their weights. docs/methods.md has the method."""
