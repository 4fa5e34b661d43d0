"""Loads without data. ComfyUI's loaders only log a weight that is missing or a scale that is dropped, and sample on."""
