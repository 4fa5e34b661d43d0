class WeightloomError(Exception):
    """A refusal. Its message names the file or key, the cause and the remedy."""


class NonFinite(WeightloomError):
    """A computed value is NaN or inf."""
