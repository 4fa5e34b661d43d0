"""A saved model's recipe in a few words: `0.7 A + 0.3 B, then Quantize`, with what each letter stands for."""

from collections import Counter
from graphlib import CycleError, TopologicalSorter
from string import ascii_uppercase
from typing import Any

from ...core import WeightloomError
from ..links import Graph, is_link, parents
from ..lora_lists import read_list

_MOST_NODES = 100
_MODELS = ("base", "state_dict", "state_dict_a", "state_dict_1")  # the input that a node's result continues
_DETAILS = {"Prune": ("keep", "target"), "Cast": ("dtype",), "Quantize": ("format",), "QuantizeToBudget": ("budget",)}
_UNCHANGING = ("Save", "Hold", "Inspect", "Compare")


def describe_recipe(graph: Any) -> list[tuple[str, str]]:
    """The recipe as rows for a report. Empty if the graph is not one that Save wrote."""
    try:
        return _Formula(graph).rows if 0 < len(graph) <= _MOST_NODES else []
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, CycleError, WeightloomError):
        return []


class _Formula:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._texts: dict[str, str] = {}
        self._letters: dict[str, str] = {}  # by what they stand for
        readers = Counter(parent for node in graph.values() for parent in set(parents(node)))
        order = list(TopologicalSorter({name: parents(node) for name, node in graph.items()}).static_order())
        for name in order:
            self._texts[name] = self._text(graph[name]["class_type"].removeprefix("Weightloom"), graph[name]["inputs"])
        (last,) = (name for name in order if not readers[name])
        self.rows = [("Recipe", self._texts[last]), *((letter, text) for text, letter in self._letters.items())]

    def _text(self, kind: str, inputs: dict[str, Any]) -> str:
        def model(name: str) -> str:
            return self._letter(self._texts[inputs[name][0]])

        def number(name: str, default: float) -> str:
            value = inputs.get(name, default)
            return f"({self._texts[value[0]][:20]})" if is_link(value) else f"{float(value):.4g}"

        slots = [n for n in range(1, 9) if f"state_dict_{n}" in inputs]
        only = f", on {inputs['keys']}" if isinstance(inputs.get("keys"), str) and inputs["keys"].strip() else ""
        method = inputs.get("method")
        match kind:
            case "Load":
                name = inputs["checkpoint"]
                return self._texts[name[0]] if is_link(name) else str(name)
            case "BlockWeights":
                return "by block"
            case "Merge":
                weights = [inputs.get(f"weight_{n}", 1) for n in slots]
                divides, is_plain = inputs.get("normalize", True), not any(map(is_link, weights))
                total = sum(map(float, weights)) if divides and is_plain else 1
                shares = [f"{float(it) / total:.4g}" for it in weights] if is_plain and total else []
                shares = shares or [number(f"weight_{n}", 1) for n in slots]
                terms = _sum([(share, model(f"state_dict_{n}")) for share, n in zip(shares, slots, strict=True)])
                return terms + (", over the sum of the weights" if divides and not is_plain else "") + only
            case "Blend":
                share = number("share_b", 0.5)
                rest = f"(1 - {share[1:]}" if share.startswith("(") else f"{1 - float(share):.4g}"
                terms = _sum([(rest, model("state_dict_a")), (share, model("state_dict_b"))])
                return terms + (f", by {method}" if method not in (None, "linear") else "") + only
            case "AddDifference":
                a, b, c = (model(f"state_dict_{letter}") for letter in "abc")
                terms = _sum([("", a), (number("strength", 1), f"({b} - {c})")])
                return terms + (f", by {method}" if method not in (None, "add") else "") + only
            case "MergeDeltas":
                base = model("base")
                terms = _sum([(number(f"weight_{n}", 1), f"({model(f'state_dict_{n}')} - {base})") for n in slots])
                return _sum([("", base), (number("strength", 1), f"{method or 'ties'} of {terms}")]) + only
            case "BakeLora":
                terms = _sum([("", model("state_dict")), (number("strength", 1), f"LoRA {model('lora')}")])
                more = read_list(text) if isinstance(text := inputs.get("more_loras"), str) else []
                return _sum([("", terms), *((it.typed_strength, f"LoRA {self._letter(it.typed)}") for it in more)])
            case "ExtractLora":
                return f"a LoRA of {model('tuned')} - {model('base')}, rank {number('rank', 32)}{only}"
            case "Combine":
                return f"{model('state_dict')} with {model('addition')} put in"
        source = next((inputs[name][0] for name in _MODELS if is_link(inputs.get(name))), None)
        if source is None:
            return str(inputs.get("value", kind))  # a primitive, or a node of another pack
        before = self._texts[source]
        if self._graph[source]["class_type"] == "WeightloomLoad":
            before = self._letter(before)
        settings = [" ".join(it.split()) for name in _DETAILS.get(kind, ()) if isinstance(it := inputs.get(name), str)]
        detail = next((f" ({setting})" for setting in settings if setting), "")
        return before if kind in _UNCHANGING else f"{before}, then {kind}{detail}{only}"

    def _letter(self, text: str) -> str:
        if text in self._letters.values():
            return text
        laps, place = divmod(len(self._letters), len(ascii_uppercase))
        return self._letters.setdefault(text, f"{ascii_uppercase[place]}{laps or ''}")


def _sum(terms: list[tuple[str, str]]) -> str:
    return " + ".join(f"{factor} {term}".strip() for factor, term in terms).replace("+ -", "- ")
