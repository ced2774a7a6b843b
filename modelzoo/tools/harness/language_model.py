"""A GPT as lm-eval wants one. Text is cut and scored as lm-eval does for a Hugging Face model."""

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

Pair = tuple[list[int], list[int]]  # a context and its continuation
Score = tuple[float, bool]  # the continuation's log-likelihood, and whether greedy decoding gives it

# What a task may say about generating, as long as it asks for nothing.
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1, "min_p": 0}


class GptLM(TemplateLM):
    def __init__(self, model: GPT2LMHeadModel, tokenizer: Tokenizer, batch_size: int) -> None:
        super().__init__()
        self._model, self._tokenizer, self._batch_size = model.eval(), tokenizer, batch_size
        self.max_length = model.config.max_position_embeddings

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    def tok_encode(self, string: str, *_: Any, **__: Any) -> list[int]:
        return [int(token) for token in self._tokenizer.encode(string)]

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[Score]:
        return self._score([(context or [self.eot_token_id], rest) for _, context, rest in requests])

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        texts = [self._windows(*request.args) for request in requests]
        scores = iter(self._score([window for windows in texts for window in windows]))
        return [sum(next(scores)[0] for _ in windows) for windows in texts]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        return [
            self._generate(request.task_name, *request.args)
            for request in tqdm(requests, "Generating", disable=None)
        ]

    def _windows(self, text: str) -> list[Pair]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.eot_token_id, self.max_length, 1)
        return list(map(make_disjoint_window, windows))

    @torch.inference_mode()
    def _score(self, pairs: Sequence[Pair]) -> list[Score]:
        scores = [(0.0, True)] * len(pairs)
        askers = defaultdict(list)  # choices of one token each share a pass through the model
        for number, (context, continuation) in enumerate(pairs):
            if len(continuation) > self.max_length:
                raise UserError(
                    f"A task has an answer of {len(continuation)} tokens, but model.max_position_embeddings "
                    f"is {self.max_length}. Choose a task with shorter answers."
                )
            if continuation:
                askers[tuple((context + continuation)[-self.max_length - 1 : -1])].append(number)
        rows = sorted(askers, key=len, reverse=True)
        device = self._model.lm_head.weight.device
        for start in tqdm(range(0, len(rows), self._batch_size), "Scoring", disable=None):
            batch = rows[start : start + self._batch_size]
            ids_BS = pad_sequence([torch.tensor(row, device=device) for row in batch], batch_first=True)
            for row, hidden_SH in zip(batch, self._model.decode(ids_BS), strict=True):
                for number in askers[row]:
                    wanted_S = torch.tensor(pairs[number][1], device=device)
                    logits_SV = self._model.logits(hidden_SH[len(row) - len(wanted_S) : len(row)])
                    total = logits_SV.log_softmax(-1).gather(1, wanted_S[:, None]).sum()
                    scores[number] = float(total), logits_SV.argmax(-1).equal(wanted_S)
        return scores

    def _generate(self, task: str | None, prompt: str, given: dict[str, Any]) -> str:
        settings: dict[str, Any] = dict(normalize_gen_kwargs(given))
        stops, most = [stop for stop in settings.pop("until") if stop], settings.pop("max_gen_toks")
        temperature = settings.pop("temperature", 1.0) * settings.pop("do_sample")
        sampling = Sampling(
            temperature, **{key: settings.pop(key) for key in ("top_k", "top_p") if key in settings}
        )
        if unknown := [key for key, value in settings.items() if value not in (None, _NEUTRAL.get(key))]:
            raise UserError(f"The task {task} sets generation_kwargs.{unknown[0]}, which is not implemented.")
        if most >= self.max_length:
            raise UserError(
                f"The task {task} generates up to {most} tokens, but model.max_position_embeddings is "
                f"{self.max_length}. Lower its generation_kwargs.max_gen_toks."
            )

        def is_done(made: list[int]) -> bool:
            text = self._tokenizer.decode(made)
            return len(made) >= most or self.eot_token_id in made or any(stop in text for stop in stops)

        context = self.tok_encode(prompt)[most - self.max_length :] or [self.eot_token_id]
        made = generate(self._model, context, sampling, self._tokenizer.vocab_size, is_done)
        return postprocess_generated_text(self._tokenizer.decode(made), stops, None)
