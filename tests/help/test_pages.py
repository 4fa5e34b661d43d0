"""A page keeps up with its node, and reads well in a narrow panel."""

import re

import pytest

from weightloom.core.families import CONVERTIBLE
from weightloom.core.ratios.curves import PRESETS
from weightloom.nodes import BlockWeights, ToComfyKeys

from .pages import EXAMPLES, FOLDER, PAGES, prose

each_page = pytest.mark.parametrize(("node", "page"), PAGES.items(), ids=[node.__name__ for node in PAGES])
_FILES = {"_map.pt", "adapter_config.json", "config.json", "models/weightloom_profiles", "output/weightloom_profiles"}
_NUMBA = {"-m pip install --upgrade numba"}
_SIGNS = {"=", "!", "*", "in", "out", "config"}


def quoted(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def choices(node):
    return {choice for spec in node.INPUTS.values() if isinstance(spec.type, tuple) for choice in spec.type}


def test_every_page_has_a_node():
    assert {path.name for path in FOLDER.iterdir()} == {f"Weightloom{node.__name__}.md" for node in PAGES}


@each_page
def test_a_page_says_what_for_then_how_to_wire_then_what_to_start_with(node, page):
    assert re.match(rf"# {node.TITLE}\n\n\w", page)
    assert re.findall(r"^## (.+)", page, re.MULTILINE)[:2] == ["Wire it", "Start with"]


@each_page
def test_a_page_mentions_every_input_and_choice(node, page):
    mentioned = quoted(page)
    for name, first, last in re.findall(r"`(\w+_)(\d)` to `\1(\d)`", page):
        mentioned |= {f"{name}{number}" for number in range(int(first), int(last) + 1)}
    for title in re.findall(r"work as in (Blend|Quantize)", page):  # it refers to that page for their choices
        other = next(it for it in PAGES if title == it.TITLE)
        mentioned |= choices(node) & choices(other) & quoted(PAGES[other])
    assert not {*node.INPUTS, *choices(node)} - mentioned


@each_page
def test_quoted_text_is_a_name_that_exists_or_part_of_an_example(node, page):
    names = {name for other in PAGES for name in (*other.INPUTS, *other.RETURN_NAMES, *choices(other))}
    typed = {word for it in EXAMPLES for text in it.widgets.values() for word in text.split()}
    assert not quoted(prose(page)) - names - typed - _FILES - _NUMBA - _SIGNS


@each_page
def test_no_table_or_block_escapes_being_an_example(node, page):
    assert not re.search(r"```|~~~|\||^( {4}|\t)", prose(page), re.MULTILINE)


@each_page
def test_a_page_stands_alone_in_a_narrow_panel(node, page):
    assert "](" not in page
    assert all(line.count("|") <= 4 for line in page.splitlines())
    assert all(len(line) <= 32 for block in page.split("```")[1::2] for line in block.splitlines())
    assert not re.search(r"\b(wide|home|sinks?|tensors?|dtypes?|state dict)\b", re.sub(r"`[^`]+`", "", prose(page)))


@each_page
def test_the_templates_that_a_page_names_exist_and_hold_its_node(node, page):
    for name in re.findall(r'template "([^"]+)"', page):
        template = FOLDER.parents[1] / "example_workflows" / f"{name}.json"
        assert f'"Weightloom{node.__name__}"' in template.read_text(encoding="utf-8")


def test_to_comfy_keys_names_the_families_that_it_knows():
    page = re.sub(r" \(.+? too\)", "", PAGES[ToComfyKeys]).replace(" and ", ", ")
    assert f"It knows {', '.join(CONVERTIBLE)}." in page


def test_the_presets_are_counted_rightly():
    assert f"all {len(PRESETS)} of" in PAGES[BlockWeights]
