"""The family data is consistent in itself. Whether it is true of ComfyUI is for tests/conformance."""

import runpy
from dataclasses import fields
from pathlib import Path

import pytest

from weightloom.core.families import BY_ID, FAMILIES
from weightloom.core.families.parts import PARTS


def test_ids_are_unique():
    assert len(BY_ID) == len(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda it: it.id)
def test_a_family_is_well_formed(family):
    assert family.marks
    lists = [it.name for it in fields(family) if it.default == ()]
    assert [name for name in lists if not isinstance(getattr(family, name), tuple)] == [], "a comma is missing"
    assert {*family.encoders, *family.variant_of, *(it.removesuffix(".diffusers") for it in family.wins_over)} <= {
        *BY_ID
    }
    assert not [
        id for id in family.wins_over if id in BY_ID and family.id in BY_ID[id].wins_over + BY_ID[id].variant_of
    ]
    assert not family.latents or any(it.kind == "vae" and it.latents == family.latents for it in FAMILIES)


def test_every_diffusion_family_lists_its_parts():
    unlisted = [it.id for it in FAMILIES if it.kind == "diffusion" and not PARTS.keys() & {it.id, *it.variant_of}]
    assert unlisted == ["unet.diffusers"]  # the name of a kind, not of a model
    assert PARTS.keys() <= BY_ID.keys()


def test_the_manual_has_the_current_table():
    tool = runpy.run_path(Path(__file__).parents[2] / "tools" / "family_table.py")
    assert tool["table"]() in tool["PAGE"].read_text(encoding="utf-8"), "run tools/family_table.py"
