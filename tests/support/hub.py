from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from support.tiers import full_tier_only


def downloaded(repository):
    """A small public model, from the Hugging Face cache or the hub."""
    full_tier_only()
    try:
        return Path(snapshot_download(repository, allow_patterns=["*.safetensors", "*.json", "*.txt", "*.model"]))
    except OSError as error:
        pytest.skip(f"{repository} cannot be downloaded: {type(error).__name__}")
