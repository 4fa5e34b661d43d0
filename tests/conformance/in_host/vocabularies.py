"""The host builds a tokenizer with every text encoder, from the same few folders, and never changes one."""

from functools import cache

from transformers import PreTrainedTokenizerBase


def read_each_once():
    read = PreTrainedTokenizerBase.from_pretrained.__func__

    @cache
    def from_pretrained(cls, *args, **options):
        tokenizer = read(cls, *args, **options)
        tokenizer.get_vocab = cache(tokenizer.get_vocab)
        return tokenizer

    PreTrainedTokenizerBase.from_pretrained = classmethod(from_pretrained)
