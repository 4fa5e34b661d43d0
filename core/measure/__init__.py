"""What needs a look at the data: comparing, quantizing to a size, and profiling a model as it runs."""
