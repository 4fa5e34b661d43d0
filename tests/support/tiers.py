"""The quick tier is every test that never asks for a host, a browser or a download, and is not marked `slow`."""

import pytest

LEFT_OUT = "left to the full tier"
is_quick = False


def full_tier_only():
    if is_quick:
        pytest.skip(LEFT_OUT)
