"""LoRAs and their kin: reading them, finding their places in a model, baking them in and extracting them."""
