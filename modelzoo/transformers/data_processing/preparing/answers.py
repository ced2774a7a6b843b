"""Turns a chat, or a prompt with its completion, into tokens and a mask of the answers among them."""

import itertools
import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt

from csrun.errors import UserError
from modelzoo.common.config import Section
from modelzoo.transformers.spelling import any_case

from .records import Record
from .tokenization import Piece, Tokenizer

Message = dict[str, Any]
Span = tuple[int, int]  # of characters

_KINDS = {
    "text_key": "text",
    "messages_key": "chat",
    "completion_key": "completion",
    "prompt_key": "completion",
}
_ROLES = {"human": "user", **dict.fromkeys(["gpt", "bot", "model"], "assistant")}
_MARK = "\ue000answer\ue001"  # private-use characters, which no template treats specially
_CHAT_END = "<|im_end|>"


class Sample(NamedTuple):
    ids: np.ndarray
    in_loss: np.ndarray  # for each token, whether it is a label


class RecordKeys(Section):
    """How to read a record. prepare_data.py has a flag for each key."""

    text_key: str = Field("text", description="The key or column of a document")
    prompt_key: str = Field("prompt", description="That of a prompt, or of the input of a seq2seq model")
    completion_key: str = Field("completion", description="That of its answer")
    messages_key: str = Field("messages", description="That of a chat's list of turns")
    role_key: str = Field("role", description="The key of a turn's role. ShareGPT's `from` is found too")
    content_key: str = Field(
        "content", description="The key of a turn's text. ShareGPT's `value` is found too"
    )
    sep_token: str | None = Field(
        None,
        description="Join a prompt and its completion with this text. If unset they form a chat, or are "
        "simply joined if the tokenizer has no chat template",
    )
    as_chat: bool = Field(False, description="Make them a chat even without a template, in ChatML")
    chat_template: str | None = Field(None, description="A Jinja template, in place of the tokenizer's")
    too_long: Annotated[Literal["drop", "keep_start", "keep_end"], any_case()] = Field(
        "keep_start", description="What to do with a prompt and answer, or a chat, that does not fit"
    )
    min_sequence_len: NonNegativeInt = Field(0, description="Drop a record with fewer tokens")


class SampleEncoder:
    """`counts` says what became of the records. `flag` is the prefix of a key's name in messages."""

    def __init__(self, tokenizer: Tokenizer, keys: RecordKeys, flag: str) -> None:
        self.tokenizer, self._keys, self._flag = tokenizer, keys, flag
        self.counts: Counter[str] = Counter()

    def kind_of(self, record: Record) -> str:
        """Return "chat", "completion" or "text". A key that the user has set goes before the defaults."""
        keys = self._keys
        renamed = [key for key in _KINDS if getattr(keys, key) != RecordKeys.model_fields[key].default]
        present = [key for key in _KINDS if record.find(getattr(keys, key))]
        named = [key for key in present if key in keys.model_fields_set]
        otherwise = "messages_key" if record.find("conversations") else "text_key"
        return _KINDS[[*renamed, *named, *present, otherwise][0]]

    def document(self, record: Record) -> Sample | None:
        text = self.text(record, "text_key")
        ids = self.tokenizer.encode_piece(Piece("", text, ""))
        if not text.strip() or len(ids) < self._keys.min_sequence_len:
            return self._dropped("as empty or too short")
        return Sample(ids, np.ones(len(ids), bool))

    def answered(self, record: Record, kind: str, most_tokens: int) -> Sample | None:
        """Return a chat or a completion, or None if it is dropped."""
        sample = self._chat(record) if kind == "chat" else self._completion(record)
        if sample is None or not sample.in_loss[1:].any():
            return self._dropped("with an empty part or no answer")
        if len(sample.ids) < self._keys.min_sequence_len:
            return self._dropped("as too short")
        if len(sample.ids) <= most_tokens:
            return sample
        part = slice(most_tokens) if self._keys.too_long == "keep_start" else slice(-most_tokens, None)
        if self._keys.too_long == "drop" or not sample.in_loss[part][1:].any():
            return self._dropped("as too long")
        self.counts["truncated"] += 1
        return Sample(sample.ids[part], sample.in_loss[part])

    def text(self, record: Record, key: str) -> str:
        return record.text(getattr(self._keys, key), self._flag + key)

    def _dropped(self, reason: str) -> Any:
        self.counts[f"dropped {reason}"] += 1

    def _completion(self, record: Record) -> Sample | None:
        keys, tokenizer = self._keys, self.tokenizer
        has_turns = isinstance(record.value(keys.prompt_key, f"{self._flag}prompt_key"), list)
        if has_turns:
            prompt, answer = (self._turns(record, key) for key in ("prompt_key", "completion_key"))
            return self._rendered(record, prompt + answer, len(prompt))
        text, completion = (self.text(record, key) for key in ("prompt_key", "completion_key"))
        if not (text.strip() and completion.strip()):
            return None
        if keys.as_chat or (keys.sep_token is None and self._template):
            turns = [{"role": "user", "content": text}, {"role": "assistant", "content": completion}]
            return self._rendered(record, turns)
        text += keys.sep_token or ""
        ids, spans = tokenizer.encode_with_spans(text + completion)
        start, end = tokenizer.start_ids, tokenizer.document_end_ids
        in_loss = [*[False] * len(start), *(spans[:, 1] > len(text)), *[True] * len(end)]
        return Sample(np.array([*start, *ids, *end], np.int32), np.array(in_loss))

    def _chat(self, record: Record) -> Sample | None:
        return self._rendered(record, self._turns(record, "messages_key"))

    def _turns(self, record: Record, key: str) -> list[Message]:
        keys = self._keys
        name = record.find(getattr(keys, key), "conversations") or getattr(keys, key)
        if isinstance(turns := record.value(name, self._flag + key), str):  # as in a cell of a CSV file
            with suppress(ValueError, RecursionError):
                turns = json.loads(turns)
        if not (isinstance(turns, list) and all(isinstance(turn, Mapping) for turn in turns)):
            raise UserError(
                f"{record.where}: {name!r} should be a list of turns, each with a role and content."
            )
        messages = []
        for number, fields in enumerate(turns, start=1):
            turn = Record(f"{record.where}, turn {number}", fields)
            for extra in filter(fields.get, ("tool_calls", "reasoning_content")):
                raise UserError(f"{turn.where} has {extra}, which csrun does not render. Put it in the text.")
            role_key = turn.find(keys.role_key, "from") or keys.role_key
            content_key = turn.find(keys.content_key, "value") or keys.content_key
            role = turn.text(role_key, f"{self._flag}role_key").lower()
            content = turn.text(content_key, f"{self._flag}content_key")
            messages.append(
                {"role": _ROLES.get(role, role), "content": content, "weight": fields.get("weight")}
            )
        return messages

    def _rendered(self, record: Record, turns: list[Message], first_answer: int = 0) -> Sample | None:
        if not (turns and all(turn["content"].strip() for turn in turns if turn["role"] != "system")):
            return None
        text = self._render(record, turns)
        ids, spans = self.tokenizer.encode_with_spans(text)
        in_loss = np.zeros(len(ids), bool)
        for index in range(first_answer, len(turns)):
            if turns[index]["role"] == "assistant" and turns[index].get("weight") != 0:
                start, end = self._answer_span(record, turns, index, text)
                in_loss |= (spans[:, 1] > start) & (spans[:, 0] < end)
        return Sample(ids, in_loss)

    def _answer_span(self, record: Record, turns: list[Message], index: int, text: str) -> Span:
        """Find an answer by rendering the chat with a mark in its place. Include the token that ends it."""
        marked = [*turns[:index], turns[index] | {"content": _MARK}, *turns[index + 1 :]]
        before, mark, after = self._render(record, marked).partition(_MARK)
        if not (mark and text.endswith(after)):
            raise UserError(
                f"{record.where}: the chat template does not show turn {index + 1} as it is. Give another."
            )
        start = sum(
            1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(before, text, strict=False))
        )
        loaded, rest = self.tokenizer.loaded, after.lstrip()
        endings = [_CHAT_END, *(loaded.get_added_vocab() if loaded else ())]
        ending = max(
            (token for token in endings if token.strip() and rest.startswith(token)), key=len, default=None
        )
        return start, len(text) - (len(rest) - len(ending) if ending else len(after))

    @property
    def _template(self) -> Any:
        return self._keys.chat_template or getattr(self.tokenizer.loaded, "chat_template", None)

    def _render(self, record: Record, turns: list[Message]) -> str:
        if not self._template:  # ChatML
            return "".join(f"<|im_start|>{turn['role']}\n{turn['content']}{_CHAT_END}\n" for turn in turns)
        if not self.tokenizer.loaded:
            raise UserError(f"{self._flag}chat_template needs a Hugging Face tokenizer.")
        try:  # transformers renders it in Jinja's sandbox
            template = self._keys.chat_template
            return self.tokenizer.loaded.apply_chat_template(turns, chat_template=template, tokenize=False)
        except Exception as error:
            raise UserError(f"{record.where} does not suit the chat template: {error}") from None


def describe_counts(counts: Counter[str]) -> str:
    others = [f"{count:,} {what}" for what, count in sorted(counts.items()) if what != "records"]
    return f"Read {counts['records']:,} record(s): {', '.join(others) or 'none dropped or truncated'}."


def show_sample(tokenizer: Tokenizer, sample: Sample) -> str:
    """Decode a sample, with brackets around the tokens that count in the loss."""
    parts = []
    for in_loss, pairs in itertools.groupby(zip(*sample, strict=True), lambda pair: bool(pair[1])):
        text = repr(tokenizer.show([int(token) for token, _ in pairs]))[1:-1]
        text = text if len(text) <= 400 else f"{text[:200]} … {text[-200:]}"
        parts.append(f"⟦{text}⟧" if in_loss else text)
    return f"An example, with its loss on ⟦these tokens⟧: {''.join(parts)}"
