"""How diffusers names the keys of each family, as tables that are read in both directions."""
