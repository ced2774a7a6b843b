"""Adapts a GPT to lm-eval's interface. Text is split and scored as lm-eval does for a Hugging Face model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from csrun.errors import UserError
from modelzoo.tools.harness.generation import Sampling, generate
from modelzoo.transformers.data_processing.preparing.tokenization import Tokenizer
from modelzoo.transformers.pytorch.gpt2.model import GPT2LMHeadModel

ScoreRequest = tuple[list[int], list[int]]  # a context and its continuation
Score = tuple[float, bool]  # the continuation's log-likelihood, and whether greedy decoding gives it

# Generation settings that are not implemented. A task may set them only to these values, which do nothing.
_NO_OP_SETTINGS = {"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1, "min_p": 0}


def check_answer_fits(tokens: int, max_length: int) -> None:
    if tokens > max_length:
        raise UserError(
            f"A task has an answer of {tokens} tokens, but the model's max_position_embeddings is "
            f"{max_length}. Choose a task with shorter answers."
        )


def check_generation_fits(task: str | None, max_tokens: int, max_length: int) -> None:
    if max_tokens >= max_length:
        raise UserError(
            f"The task {task} generates up to {max_tokens} tokens, but the model's max_position_embeddings "
            f"is {max_length}. Lower its generation_kwargs.max_gen_toks."
        )


class GptLM(TemplateLM):
    def __init__(self, model: GPT2LMHeadModel, tokenizer: Tokenizer, batch_size: int) -> None:
        super().__init__()
        self._model, self._tokenizer, self._batch_size = model.eval(), tokenizer, batch_size
        self.max_length = model.config.max_position_embeddings

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return next(iter(self._tokenizer.start_ids), self.eot_token_id)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids, start = [int(token) for token in self._tokenizer.encode(string)], list(self._tokenizer.start_ids)
        return ids if add_special_tokens is False or ids[: len(start)] == start else start + ids

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[Score]:
        return self._score([(context or [self.prefix_token_id], rest) for _, context, rest in requests])

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        texts = [self._windows(*request.args) for request in requests]
        scores = iter(self._score([window for windows in texts for window in windows]))
        return [sum(next(scores)[0] for _ in windows) for windows in texts]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        return [
            self._generate(request.task_name, *request.args)
            for request in tqdm(requests, "Generating", disable=None)
        ]

    def _windows(self, text: str) -> list[ScoreRequest]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
        return list(map(make_disjoint_window, windows))

    @torch.inference_mode()
    def _score(self, pairs: Sequence[ScoreRequest]) -> list[Score]:
        scores = [(0.0, True)] * len(pairs)
        requests_by_input = defaultdict(list)  # one-token choices have the same input, so one forward pass
        for index, (context, continuation) in enumerate(pairs):
            check_answer_fits(len(continuation), self.max_length)
            if continuation:
                requests_by_input[tuple((context + continuation)[-self.max_length - 1 : -1])].append(index)
        rows = sorted(requests_by_input, key=len, reverse=True)
        device = self._model.lm_head.weight.device
        for start in tqdm(range(0, len(rows), self._batch_size), "Scoring", disable=None):
            batch = rows[start : start + self._batch_size]
            ids_BS = pad_sequence([torch.tensor(row, device=device) for row in batch], batch_first=True)
            for row, hidden_SH in zip(batch, self._model.decode(ids_BS), strict=True):
                for index in requests_by_input[row]:
                    targets_S = torch.tensor(pairs[index][1], device=device)
                    logits_SV = self._model.logits(hidden_SH[len(row) - len(targets_S) : len(row)])
                    total = logits_SV.log_softmax(-1).gather(1, targets_S[:, None]).sum()
                    scores[index] = float(total), logits_SV.argmax(-1).equal(targets_S)
        return scores

    def _generate(self, task: str | None, prompt: str, given: dict[str, Any]) -> str:
        settings: dict[str, Any] = dict(normalize_gen_kwargs(given))
        stops, max_tokens = [stop for stop in settings.pop("until") if stop], settings.pop("max_gen_toks")
        temperature = settings.pop("temperature", 1.0)
        if not settings.pop("do_sample"):
            temperature = 0.0
        limits = {key: settings.pop(key) for key in ("top_k", "top_p") if key in settings}
        sampling = Sampling(temperature, **limits)
        unknown = [key for key, value in settings.items() if value not in (None, _NO_OP_SETTINGS.get(key))]
        if unknown:
            raise UserError(f"The task {task} sets generation_kwargs.{unknown[0]}, which is not implemented.")
        check_generation_fits(task, max_tokens, self.max_length)

        def is_done(generated: list[int]) -> bool:
            text = self._tokenizer.decode(generated)
            has_ended = self.eot_token_id in generated or any(stop in text for stop in stops)
            return has_ended or len(generated) >= max_tokens

        context = self.tok_encode(prompt)[max_tokens - self.max_length :] or [self.eot_token_id]
        generated = generate(self._model, context, sampling, self._tokenizer.vocab_size, is_done)
        return postprocess_generated_text(self._tokenizer.decode(generated), stops, None)
