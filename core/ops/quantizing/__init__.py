"""Quantize: which layers, in which format, and how ComfyUI multiplies with them."""
