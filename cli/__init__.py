"""The command line. It runs the same node classes as ComfyUI does."""
