"""Time the LoRA fine-tune of docs/hugging-face.md against a plain transformers and peft loop.

    python -m benchmarks.lora

All sides train in float32 on the same batches, and must have the same losses.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE, STEPS, WARM_UP_STEPS, LENGTH = 8, 12, 3, 128

Chat = list[dict[str, str]]
Run = tuple[list[float], list[float]]  # each step's loss, and the time at which it ended


def short_chats(tokenizer: Any) -> list[Chat]:
    """Questions and answers cut from Python's language reference, which fill at most half a row."""
    words, draw, chats = " ".join(topics.values()).split(), random.Random(0), list[Chat]()
    while len(chats) < BATCH_SIZE * STEPS:
        starts = {role: draw.randrange(len(words) - 20) for role in ("user", "assistant")}
        chat = [
            {"role": role, "content": " ".join(words[start : start + draw.randint(2, 16)])}
            for role, start in starts.items()
        ]
        if len(tokenizer.apply_chat_template(chat, return_dict=False)) <= LENGTH // 2:
            chats.append(chat)
    return chats


def plain_loop(tokenizer: Any, chats: list[Chat], **padding: Any) -> Run:
    torch.manual_seed(1)
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(pretrained, lora).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-6, weight_decay=0)
    losses, times = [], []
    for start in range(0, len(chats), BATCH_SIZE):
        part = chats[start : start + BATCH_SIZE]
        rows = tokenizer.apply_chat_template(part, return_dict=False)
        batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt", padding_side="right", **padding)
        labels = torch.full_like(batch["input_ids"], -100)
        for chat, row, row_labels in zip(part, rows, labels, strict=True):
            prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
            answer = slice(len(prompt), len(row) - 1)  # a line break follows the token that ends it
            row_labels[answer] = torch.tensor(row[answer])
        loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.time())
    return losses, times


def zoo_run(chats: list[Chat]) -> Run:
    script = Path(__file__).parents[1] / "modelzoo/transformers/pytorch/hugging_face/run.py"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chats.jsonl").write_text(
            "".join(json.dumps({"messages": chat}) + "\n" for chat in chats)
        )
        settings = ["train_input.shuffle=false", f"runconfig.max_steps={STEPS}", "runconfig.log_steps=1"]
        flags = ["--mode=train", f"--params={script.parent}/configs/params.yaml"]
        flags += [f"--set={setting}" for setting in settings]
        subprocess.run([sys.executable, script, "CSX", *flags], cwd=folder, check=True)
        events = EventAccumulator(f"{folder}/model_dir/train").Reload().Scalars("loss")
    return [event.value for event in events], [event.wall_time for event in events]


def rate(times: list[float]) -> float:
    timed = times[WARM_UP_STEPS - 1 :]
    return BATCH_SIZE * (len(timed) - 1) / (timed[-1] - timed[0])


def main() -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    chats = short_chats(tokenizer)
    real = statistics.mean(len(row) for row in tokenizer.apply_chat_template(chats, return_dict=False))
    losses, times = zoo_run(chats)
    print(f"csrun: {rate(times):.2f} chats/s, with {real:.0f} tokens in a chat on average")
    for padding in ({"padding": "max_length", "max_length": LENGTH}, {"padding": "longest"}):
        plain_losses, plain_times = plain_loop(tokenizer, chats, **padding)
        gap = max(abs(ours / theirs - 1) for ours, theirs in zip(losses, plain_losses, strict=True))
        ratio = rate(times) / rate(plain_times)
        print(f"{padding}: csrun is {ratio:.2f} times as fast, and its losses are within {gap:.0e}")
        torch.testing.assert_close(losses, plain_losses, rtol=1e-3, atol=0)


if __name__ == "__main__":
    main()
