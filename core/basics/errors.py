from .printable import printable


class WeightloomError(Exception):
    """A refusal. Its message names the file or key, the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())  # ComfyUI logs it as it is


class NonFinite(WeightloomError):
    """A computed value is NaN or inf."""
