"""Runs the commands of docs/hugging-face.md, with a tiny Llama in place of the real one."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.end_to_end.model_folder import ROOT
from tests.modelzoo.transformers.tiny import save_model

PAGE = (ROOT / "docs/hugging-face.md").read_text()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_page_shows_the_folders_params():
    params = (ROOT / "modelzoo/transformers/pytorch/hugging_face/configs/params.yaml").read_text()
    assert re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1] in params


def test_the_tutorial_works_as_written(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    save_model(tmp_path / "tiny", "LlamaForCausalLM", **sizes)
    copying, *rest = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    # A folder that has the model's name is found before the hub is asked.
    commands = "".join([copying, f"mkdir {Path(MODEL).parent}; mv ../tiny {MODEL}\n", *rest])
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    log = subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, env=environment, text=True)

    assert "Read 240 record(s): none dropped" in log and "WARNING" not in log
    losses = [float(loss) for loss in re.findall(r"Loss=([\d.]+)", log)]
    assert len(losses) == 6 and losses[-1] < losses[0]
    assert f"{MODEL} says:" in log and "pirate says:" in log
