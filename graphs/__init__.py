"""Workflows without ComfyUI's executor: reading them in either format, and running or previewing our nodes."""
