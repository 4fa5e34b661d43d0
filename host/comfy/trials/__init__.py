"""Trial loads without data. ComfyUI's loaders only log a missing weight or a dropped scale, and carry on."""
