"""Writes the table of families in docs/nodes.md from the family data."""

from collections import defaultdict
from pathlib import Path

from weightloom.core.families import BY_ID, FAMILIES, Family

PAGE = Path(__file__).resolve().parents[1] / "docs" / "nodes.md"
HEADER = (
    "| Family | Stacks that can be pruned | VAE | Text encoders in a checkpoint | Diffusers names | Run in ComfyUI |"
)


def table() -> str:
    names: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for family in FAMILIES:
        is_only_a_size = any(BY_ID[id].name == family.name for id in family.variant_of)
        if family.kind == "diffusion" and not (family.diffusers_names or is_only_a_size):
            names[_cells(family)].add(family.name)
    rows = sorted(((", ".join(sorted(it)), *cells) for cells, it in names.items()), key=lambda row: row[0].lower())
    return "\n".join([HEADER, "|---" * 6 + "|", *(f"| {' | '.join(row)} |" for row in rows)])


def _cells(family: Family) -> tuple[str, ...]:
    stacks = "|".join([family.counted, *(it.names for it in family.stacks if it.caution)]).split("|")
    vaes = (it.name for it in FAMILIES if it.kind == "vae" and family.latents and it.latents == family.latents)
    return (
        _code([it for it in stacks if it and not family.stack(it).fixed_because]),
        next(vaes, "").removesuffix(" VAE"),
        ", ".join(BY_ID[id].name for id in family.encoders),
        "converted" if any(it.is_convertible and it.name == family.name for it in FAMILIES) else "",
        "never" if family.is_untried else "",
    )


def _code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


if __name__ == "__main__":
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(HEADER)
    PAGE.write_text(before + table() + "\n" + "".join(rest.partition("\n\n")[1:])[1:], encoding="utf-8")
