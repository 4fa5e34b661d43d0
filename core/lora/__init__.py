"""LoRAs and their kin: reading and spelling their adapters, and finding the targets of those in a model."""
