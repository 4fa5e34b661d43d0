"""Merge by Prompts beside plain ratios, TIES and DARE: `python tools/in_venv.py merging`.

Each parent is calibrated on its own prompt. A merge is judged on other noise or other text, against that parent.
"""

import inspect
import json
import math
from collections.abc import Callable, Iterable
from itertools import product
from pydoc_data.topics import topics
from typing import Any

import digits
import torch
from fidelity import GPT2, divergence, download, row, table
from transformers import AutoModelForCausalLM, AutoTokenizer

from weightloom import core

OWN, OTHERS = (3, 7), [0, 1, 2, 4, 5, 6, 8, 9]
Judge = Callable[[core.StateDict], list[float]]  # the errors from the two parents, then any others


def profile_of(model: core.StateDict, prompts: list[int]) -> core.Profile:
    network = digits.network(model)
    with core.listening(network) as profile:
        digits.sampled(network, prompts, 1, steps=4)
        return profile()


def judge_of_digits(base: core.StateDict, parents: list[core.StateDict]) -> Judge:
    """From each parent on its prompt, from each on a prompt with the words of both, and from the base on the others."""
    networks = [digits.network(it) for it in (*parents, base)]
    paths = [digits.sampled(it, own, 2, 8)[0] for it, own in zip(networks, ([3] * 6, [7] * 6, OTHERS), strict=True)]
    calls = [[torch.cat(it) for it in zip(*path, strict=True)] for path in paths]
    both = digits.PROMPTS[list(OWN)].flatten(0, 1).expand(len(calls[0][0]), -1, -1)
    cases = [*zip(networks, calls, strict=True)]
    cases[2:2] = [(network, [*call[:2], both]) for network, call in cases[:2]]
    wanted = [network(*call).sample for network, call in cases]

    def judge(model: core.StateDict) -> list[float]:
        network = digits.network(model)
        return [
            float((network(*call).sample - it).norm() / it.norm()) for (_, call), it in zip(cases, wanted, strict=True)
        ]

    return judge


def best(judge: Judge, merges: Iterable[core.StateDict]) -> list[float]:
    return min(map(judge, merges), key=lambda errors: math.hypot(*errors[:2]))


def plain_merges(
    base: core.StateDict, parents: list[core.StateDict], judge: Judge, ratios: list[float]
) -> dict[str, Any]:
    """Each at the settings that turn out best, which a user cannot know."""

    def merged(method: str, weights: Iterable[float], density: float, strength: float = 1) -> core.StateDict:
        return core.merge_deltas(base, parents, list(weights), method, density, strength)

    tries = list(product((0.2, 0.5), ratios[1::2]))
    return {
        "best plain ratios": best(judge, (merged("task_arithmetic", it, 1) for it in product(ratios, repeat=2))),
        "best TIES": best(judge, (merged("ties", (1, 1), density, 1.5 * it) for density, it in tries)),
        "best DARE": best(judge, (merged("dare", (1, 1), *it) for it in tries)),
    }


def of_digits(title: str, inputs: list[core.StateDict]) -> None:
    base, is_lora = digits.trained(), bool(inputs[0].anatomy.of_kind("lora"))
    parents = [core.hold(core.bake_lora(base, it)) for it in inputs] if is_lora else inputs
    profiles = [profile_of(parent, [digit] * 4) for parent, digit in zip(parents, OWN, strict=True)]
    judge, others = judge_of_digits(base, parents), profile_of(base, OTHERS)
    found = plain_merges(base, parents, judge, [0.4, 0.5, 0.6, 0.7, 0.85, 1])
    if is_lora:
        found["by prompts"] = judge(core.bake_lora(base, core.merge_by_prompts(inputs, profiles)))
        found["with `untouched`"] = judge(core.bake_lora(base, core.merge_by_prompts(inputs, profiles, None, others)))
        found["the 3 alone"] = judge(parents[0])
        alone = core.merge_by_prompts(inputs[:1], profiles[:1], None, others)
        found["the 3 alone, with `untouched`"] = judge(core.bake_lora(base, alone))
    else:
        found["by prompts"] = judge(core.merge_by_prompts(inputs, profiles))
        found["with the base for the others"] = judge(core.merge_by_prompts([*inputs, base], [*profiles, others]))
    columns = ("The 3", "The 7", "Both words, from the 3", "from the 7", "Other digits, from the base")
    table(f"Two {title} of the digits model", "Merge", *columns)
    for name, errors in found.items():
        row(name, *(f"{it:.1%}" for it in errors))


def of_gpt2() -> None:
    """One fine-tune learns Python's manual, and one Python's source code."""
    folder = download(GPT2)
    tokenizer, network = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    base = core.StateDict.from_tensors({key: it.clone() for key, it in network.transformer.state_dict().items()})
    texts = [" ".join(topics.values()), "".join(map(inspect.getsource, (inspect, json.decoder, json.encoder)))]
    parents, profiles, cases = [], [], []
    for text in texts:
        pieces = tokenizer(" ".join(text.split()), return_tensors="pt", verbose=False).input_ids.split(256, 1)[:-1]
        pieces = [pieces[it] for it in torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]
        network.transformer.load_state_dict(core.to_tensors(base))
        adam = torch.optim.AdamW(network.transformer.h.parameters(), 1e-4)
        with torch.enable_grad():
            for piece in pieces[:60]:
                network.zero_grad()
                network(piece, labels=piece).loss.backward()
                adam.step()
        parents.append(
            core.StateDict.from_tensors({k: it.clone() for k, it in network.transformer.state_dict().items()})
        )
        with core.listening(network) as profile:
            for piece in pieces[:8]:
                network(piece)
            profiles.append(profile())
        unseen = torch.cat(pieces[-3:])
        cases.append((unseen, network(unseen).logits.log_softmax(-1)))

    def judge(model: core.StateDict) -> list[float]:
        network.transformer.load_state_dict(core.to_tensors(model))
        return [divergence(expected, network(tokens).logits) for tokens, expected in cases]

    found = plain_merges(base, parents, judge, [0.5, 0.65, 0.8, 1])
    found["by prompts"] = judge(core.merge_by_prompts(parents, profiles))
    table("Two fine-tunes of gpt2 (KL from each)", "Merge", "The manual", "Source code")
    for name, errors in found.items():
        row(name, *errors)


if __name__ == "__main__":
    with torch.no_grad():
        of_digits("LoRAs", [digits.specialist(it, is_lora=True) for it in OWN])
        tuned = [digits.specialist(it, is_lora=False) for it in OWN]
        of_digits("fine-tunes", tuned)
        in_blocks = [core.hold(core.merge([digits.trained(), it], [0, 1], keys="blocks")) for it in tuned]
        of_digits("fine-tunes, without their changes outside the blocks,", in_blocks)
        of_gpt2()
