"""GGUF's block types: their layouts, the search for their scales, and the mixes of them that people publish."""
