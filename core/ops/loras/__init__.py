"""Operations on LoRAs. Only Bake and Extract need a model."""
