"""Fine-tunes a Hugging Face classifier on CSV files with the columns id, text and label.

docs/fine-tuning.md walks through it. A file that is only for predictions needs no labels.
"""

import csv
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from modelzoo.common.pytorch.run_utils import run

Params = dict[str, Any]


def model(params: Params) -> torch.nn.Module:
    settings = params["model"]
    return AutoModelForSequenceClassification.from_pretrained(
        settings["name"], num_labels=settings["num_labels"]
    )


def loader(params: Params, section: str, file: str = "file") -> DataLoader:
    settings, tokenizer = params[section], AutoTokenizer.from_pretrained(params["model"]["name"])
    with Path(settings[file]).open(encoding="utf-8-sig", newline="") as lines:
        rows = list(csv.DictReader(lines))

    def collate(rows: list[dict[str, str]]) -> dict[str, Any]:
        batch = {name: [row[name] for row in rows] for name in ("id", "text")}
        options = {"padding": "max_length", "truncation": True, "max_length": params["model"]["max_length"]}
        batch |= tokenizer(batch["text"], return_tensors="pt", **options)
        if "label" in rows[0]:
            batch["labels"] = torch.tensor([int(row["label"]) for row in rows])
        return batch

    return DataLoader(rows, settings["batch_size"], shuffle=section == "train_input", collate_fn=collate)


def metrics(batch: dict[str, Any], output: Any) -> dict[str, torch.Tensor]:
    return {"accuracy": (output.logits.argmax(-1) == batch["labels"]).float().mean()}


if __name__ == "__main__":
    run(
        model,
        partial(loader, section="train_input"),
        partial(loader, section="eval_input"),
        predict_data_fn=partial(loader, section="eval_input", file="test_file"),
        metrics_fn=metrics,
    )
