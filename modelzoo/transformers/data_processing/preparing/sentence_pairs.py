"""Packs tokenized sentences into BERT's sequences: single segments, or pairs for next-sentence prediction."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

BLOCK_TOKENS = 1 << 19  # tokens held in memory; a random second segment is drawn from the same block
SENTENCE_ENDS = frozenset(".!?\u3002")

Sentence = list[str]
Document = list[Sentence]


class SegmentPair(NamedTuple):
    first: list[str]
    second: list[str]
    is_random: bool


def cut_sentences(tokens: Sequence[str], limit: int) -> Iterator[Sentence]:
    """Split tokens into sentences. A sentence ends at its full stop, or after `limit` tokens."""
    start = 0
    for end, token in enumerate(tokens, start=1):
        if token in SENTENCE_ENDS or end - start == limit or end == len(tokens):
            yield list(tokens[start:end])
            start = end


def in_blocks(sentences: Iterable[Sentence | None]) -> Iterator[list[Document]]:
    """Group sentences into documents, and documents into blocks. None, or a full block, ends a document."""
    block: list[Document] = [[]]
    size = 0
    for sentence in sentences:
        if sentence is None:
            if block[-1]:
                block.append([])
            continue
        block[-1].append(sentence)
        size += len(sentence)
        if size >= BLOCK_TOKENS:
            yield block
            block, size = [[]], 0
    if size:
        yield [document for document in block if document]


def single_segments(block: list[Document], max_tokens: int) -> Iterator[list[str]]:
    for document in block:
        start = 0
        while taken := _sentences_that_fit(document, start, max_tokens):
            yield list(chain(*taken))
            start += len(taken)


def pairs(block: list[Document], max_tokens: int, rng: random.Random) -> Iterator[SegmentPair]:
    """Yield pairs of segments. In about half of them, the second segment is random.

    No sentence may be longer than half of `max_tokens`. The sentences that a random segment replaces start
    the next pair, so no text is lost.
    """
    locations = [(number, at) for number, document in enumerate(block) for at in range(len(document))]
    offset = 0
    for document in block:
        start = 0
        while taken := _sentences_that_fit(document, start, max_tokens):
            cut = rng.randint(1, max(len(taken) - 1, 1))
            first = list(chain(*taken[:cut]))
            # A random segment comes from another document or, if there is none, from other sentences.
            if len(block) > 1:
                excluded = range(offset, offset + len(document))
            else:
                excluded = range(start, start + len(taken))
            if len(excluded) < len(locations) and (len(taken) == 1 or rng.random() < 0.5):
                draw = rng.randrange(len(locations) - len(excluded))
                number, at = locations[draw if draw < excluded.start else draw + len(excluded)]
                room = max_tokens - len(first)
                second = _sentences_that_fit(block[number], at, room) or [block[number][at]]
                yield SegmentPair(first, list(chain(*second))[:room], True)
                start += cut
            else:
                if len(taken) > 1:
                    yield SegmentPair(first, list(chain(*taken[cut:])), False)
                start += len(taken)
        offset += len(document)


def _sentences_that_fit(document: Document, start: int, max_tokens: int) -> list[Sentence]:
    end = start
    while end < len(document) and len(document[end]) <= max_tokens:
        max_tokens -= len(document[end])
        end += 1
    return document[start:end]
