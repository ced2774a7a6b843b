"""eval/results.json: the loss and the metrics of every evaluation."""

import json
import math
from contextlib import suppress
from typing import Any

from csrun.errors import UserError
from csrun.results.model_dir import ModelDir, replace_text
from csrun.user_input.files import read_json

VERSION = 1


def record_evaluation(
    model_dir: ModelDir, step: int, samples: int, metrics: dict[str, float], *, rewinds: bool
) -> None:
    """With `rewinds`, as in training, evaluations of later steps belong to an earlier run and are dropped."""
    path, earlier = model_dir.results("eval"), list[dict[str, Any]]()
    with suppress(UserError, LookupError, TypeError):
        history = read_json(path)["history"]
        earlier = [each for each in history if each["step"] < step or (each["step"] > step and not rewinds)]
    finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    latest = {"step": step, "samples": samples, "metrics": finite}
    history = sorted([*earlier, latest], key=lambda each: each["step"])
    replace_text(path, json.dumps({"version": VERSION, **latest, "history": history}, indent=1) + "\n")
