"""Text so large that anything but a linear reading of it would never end."""

import faulthandler
import json
import random
import signal
import sys

import pytest
import torch

from support import models
from support.tensors import lazy, refused
from weightloom import core
from weightloom.core.basics.wording import suggestion

WAN = lazy(models.wan())
SECONDS = 15  # the slowest needs about one


@pytest.fixture(autouse=True)
def time_limit():
    """Of processor time, so that a busy machine does not count. Where no signal gets through, the process is ended."""
    faulthandler.dump_traceback_later(20 * SECONDS, exit=True, file=sys.__stderr__)
    if has_timer := hasattr(signal, "setitimer"):
        signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"still reading after {SECONDS} s"))
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
    yield
    if has_timer:
        signal.setitimer(signal.ITIMER_PROF, 0)
    faulthandler.cancel_dump_traceback_later()


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ("* = " + "1" * 199_000 + "x", "is no number"),
        ("* = " + "1" * 199_000, "is outside -10 to 10"),
        ("[" * 90_000 + "1" + "\n1" * 50_000, "the list has 50,001 numbers"),
        (("* " * 1900 + "= 1\n") * 50, "too many terms"),
    ],
    ids=["no number", "a large number", "a long list", "many terms"],
)
def test_block_weights(rules, words):
    with pytest.raises(core.WeightloomError, match=words) as caught:
        core.BlockWeights(rules).resolve(WAN)
    assert len(str(caught.value)) < 300


def test_a_glob_longer_than_any_key():
    with refused("too many characters in a term"):
        core.select_keys(WAN, "*a" * 10_000_000)
    with refused("too many characters in a name"):
        core.edit_metadata(WAN, remove=["*a" * 10_000_000])


def test_metadata_with_a_huge_name_or_a_great_many():
    model = lazy({"w": torch.ones(1)}, {"a" * 50_000_000: ""})
    with refused("matches no metadata"):
        core.edit_metadata(model, remove=["*" + "a?" * 450 + "b"])
    entries = {str(number): "" for number in range(200_000)}
    assert core.edit_metadata(model, entries, ["*"]).metadata == entries


def test_a_suggestion_among_thousands_of_similar_names():
    draw = random.Random(0)
    names = ["".join(draw.choices("ab", k=198)) for _ in range(4999)] + ["a" * 190 + "-v1"]
    assert suggestion("a" * 190 + "-v2", names).startswith(f" Did you mean {names[-1]}")


def test_an_index_whose_shards_each_claim_a_huge_set(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {str(n): f"s{n}-1-of-99999.safetensors" for n in range(50)}}))
    with refused("too many shards"):
        core.load(index)
