"""Cuts texts and chats into samples of one length."""

import math
import random

import torch
from torch import Tensor

from eval.data.chats import chat_sequences, for_model
from eval.data.documents import SEPARATOR, Document
from export.calibration.user_data import passages
from runtime.tokenizer.tokenizer import Tokenizer

PASSAGE = 8  # characters for each token of a sample, so a passage is a few samples' worth


def cut_samples(
    documents: list[Document], tokenizer: Tokenizer, count: int, length: int, seed: int, longest: int | None = None
) -> Tensor:
    """Up to `count` samples of `length` tokens, drawn evenly from the documents. Only those drawn are tokenized.

    A chat is never cut from its system prompt. If one is longer than `length`, the samples are as long as it is,
    up to `longest`, and there are fewer of them.
    """
    rng, tokens = random.Random(seed), count * length
    parts = list(passages((for_model(document, tokenizer) for document in documents), PASSAGE * length))
    rng.shuffle(parts)
    drawn: list[tuple[list[int], bool]] = []  # ids, and whether they are a chat's
    room = tokens
    for part in parts:
        if room <= 0:
            break
        if isinstance(part, str):
            sequences = [tokenizer.encode(part + SEPARATOR)]
        else:
            sequences = chat_sequences(part, tokenizer, longest or length)
        drawn += [(ids, not isinstance(part, str)) for ids in sequences]
        room -= sum(map(len, sequences))
    longer = max([length, *(len(ids) for ids, is_chat in drawn if is_chat)])
    rng.shuffle(drawn)  # the parts of a long chat lie together
    samples = pack(drawn, tokenizer.prefix, longer)
    return torch.tensor(samples[: as_many_tokens(count, length, longer)], dtype=torch.long).view(-1, longer)


def pack(drawn: list[tuple[list[int], bool]], prefix: list[int], length: int) -> list[list[int]]:
    """Text runs on from one sample into the next. A chat that does not fit starts again in the next."""
    samples: list[list[int]] = []
    current: list[int] = []
    for ids, is_chat in drawn:
        while ids:
            if not current and not is_chat and ids[: len(prefix)] != prefix:
                current = list(prefix)
            room = length - len(current)
            current += ids[:room]
            ids = ids if is_chat and len(ids) > room else ids[room:]
            if len(current) == length:
                samples.append(current)
                current = []
    if current:  # the last few tokens count too: repeat them to fill a sample
        samples.append((current * length)[:length])
    return samples


def as_many_tokens(count: int, length: int, longer: int) -> int:
    """How many samples of `longer` tokens stand for `count` of `length`."""
    return math.ceil(count * length / longer)
