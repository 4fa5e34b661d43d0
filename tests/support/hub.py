from pathlib import Path

import pytest
from huggingface_hub import snapshot_download


def downloaded(repository):
    """A small public model, from the Hugging Face cache or the hub."""
    try:
        return Path(snapshot_download(repository, allow_patterns=["*.safetensors", "*.json", "*.txt", "*.model"]))
    except OSError as error:
        pytest.skip(f"{repository} cannot be downloaded: {type(error).__name__}")
