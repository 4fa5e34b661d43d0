"""The steps from which operations are built."""
