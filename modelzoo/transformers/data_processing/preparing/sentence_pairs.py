"""Sentences of word pieces -> BERT's sequences, of one segment or of two."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

BLOCK_TOKENS = 1 << 19  # held in memory; a random second segment comes from among them
SENTENCE_ENDS = frozenset(".!?\u3002")

Sentence = list[str]
Document = list[Sentence]


class Pair(NamedTuple):
    first: list[str]
    second: list[str]
    is_random: bool


def cut_sentences(pieces: Sequence[str], limit: int) -> Iterator[Sentence]:
    """A sentence ends with its full stop, or when it has `limit` pieces."""
    start = 0
    for end, piece in enumerate(pieces, start=1):
        if piece in SENTENCE_ENDS or end - start == limit or end == len(pieces):
            yield list(pieces[start:end])
            start = end


def in_blocks(sentences: Iterable[Sentence | None]) -> Iterator[list[Document]]:
    """None ends a document. So does the end of a block."""
    block: list[Document] = [[]]
    size = 0
    for sentence in sentences:
        if sentence is None:
            block += [[]] if block[-1] else []
            continue
        block[-1].append(sentence)
        if (size := size + len(sentence)) >= BLOCK_TOKENS:
            yield block
            block, size = [[]], 0
    if size:
        yield [document for document in block if document]


def single_segments(block: list[Document], room: int) -> Iterator[list[str]]:
    for document in block:
        start = 0
        while taken := _fitting(document, start, room):
            yield list(chain(*taken))
            start += len(taken)


def pairs(block: list[Document], room: int, dice: random.Random) -> Iterator[Pair]:
    """No sentence may take more than half the room. The text that a random segment displaces is used next."""
    places = [(number, at) for number, document in enumerate(block) for at in range(len(document))]
    offset = 0
    for document in block:
        start = 0
        while taken := _fitting(document, start, room):
            cut = dice.randint(1, max(len(taken) - 1, 1))
            first = list(chain(*taken[:cut]))
            # From another document if there is one, and else from outside what was taken.
            own = (
                range(offset, offset + len(document)) if len(block) > 1 else range(start, start + len(taken))
            )
            if len(own) < len(places) and (len(taken) == 1 or dice.random() < 0.5):
                draw = dice.randrange(len(places) - len(own))
                number, at = places[draw if draw < own.start else draw + len(own)]
                second = _fitting(block[number], at, room - len(first)) or [block[number][at]]
                yield Pair(first, list(chain(*second))[: room - len(first)], True)
                start += cut
            else:
                if len(taken) > 1:
                    yield Pair(first, list(chain(*taken[cut:])), False)
                start += len(taken)
        offset += len(document)


def _fitting(document: Document, start: int, room: int) -> list[Sentence]:
    end = start
    while end < len(document) and (room := room - len(document[end])) >= 0:
        end += 1
    return document[start:end]
