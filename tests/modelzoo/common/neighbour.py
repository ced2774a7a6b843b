"""A stand-in for another distribution in the `cerebras` namespace."""

import subprocess
from pathlib import Path

SCRIPT = """
import sys
import cerebras.cloud
assert "modelzoo" not in sys.modules
from cerebras.modelzoo.common.registry import registry
import cerebras.cloud.sdk, cerebras_pytorch, modelzoo.common.registry as ours
assert registry is ours.registry and cerebras.cloud.sdk.answer == 42
assert getattr(cerebras, "theirs", False) == (sys.argv[1] == "True")
assert "gpt2" in registry.list_models() and registry.list_loss() and registry.list_datasetprocessor()
assert "torch" not in sys.modules
print(ours.__file__)
"""


def import_beside_another_distribution(python, folder, has_init):
    """Install the stand-in into `folder`, and return where `python` finds the registry."""
    (folder / "cerebras/cloud").mkdir(parents=True, exist_ok=True)
    (folder / "cerebras/cloud/__init__.py").touch()
    (folder / "cerebras/cloud/sdk.py").write_text("answer = 42\n")
    if has_init:
        (folder / "cerebras/__init__.py").write_text("theirs = True\n")
    return Path(subprocess.check_output([python, "-c", SCRIPT, str(has_init)], cwd=folder, text=True).strip())
