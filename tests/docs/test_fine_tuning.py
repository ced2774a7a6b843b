"""Runs the commands of docs/fine-tuning.md, with a tiny DistilBERT in place of the real one."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import transformers
import yaml

from tests.end_to_end.model_folder import ROOT

WORDS = ["red", "green", "blue", "grey"]


def prepare(folder):
    shutil.copytree(ROOT / "examples/fine_tune", folder)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(vocabulary)})
    tokenizer.save_pretrained(folder / "tiny")
    config = transformers.DistilBertConfig(vocab_size=10, dim=16, hidden_dim=16, n_layers=1, n_heads=2)
    transformers.DistilBertModel(config).save_pretrained(folder / "tiny")
    params = yaml.safe_load((path := folder / "configs/params.yaml").read_text())
    params["model"]["name"] = "tiny"
    params["runconfig"] |= {"eval_frequency": 2, "codegen": False}
    path.write_text(yaml.safe_dump(params))
    for name, columns in [("train", 3), ("valid", 3), ("test", 2)]:
        rows = [
            ["id", "text", "label"],
            *([f"r{n}", f"{WORDS[n % 4]}, " * (1 + n % 3), n % 4] for n in range(64)),
        ]
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(row[:columns] for row in rows)


def test_the_page_works_as_written(tmp_path):
    prepare(folder := tmp_path / "work")
    commands = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.DOTALL))
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    log = subprocess.check_output(["sh", "-ec", commands], cwd=folder, env=environment, text=True)
    assert (
        "Stopping early" in log
        and "WARNING" not in log
        and "checkpoint_best.mdl" in log.split("completed")[-1]
    )
    assert json.loads((folder / "runs/1e-4/train/performance.json").read_text())["skipped_token_share"] > 0.8

    page = (folder / "comparison.html").read_text()
    differing = page.partition("Params that differ")[2].partition("</table>")[0]
    assert differing.count("<tr>") == 2 and "learning_rate</td><td>0.0001</td><td>1e-05</td>" in differing
    assert all(words in page for words in ("Evaluation: accuracy", "Best checkpoint", "Learning rate"))
    report = (folder / "runs/1e-4/report.html").read_text()
    assert "Learning rate" in report and "early_stopping_patience" in report

    lines = list(map(json.loads, (folder / "runs/3e-5/predict/predictions.jsonl").read_text().splitlines()))
    assert [line["id"] for line in lines] == [f"r{n}" for n in range(64)]
    assert lines[1]["text"] == "green, green, " and len(lines[1]["logits"]) == 4
