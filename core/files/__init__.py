"""Between a state dict and the disk or RAM: containers, shards, listing, loading and saving."""
