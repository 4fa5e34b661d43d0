"""A quantized layer as ComfyUI's files spell it: codes, scales and a tag, each under a key of its own."""
