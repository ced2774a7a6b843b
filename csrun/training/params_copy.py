"""The copy of a run's params in its model_dir. It can be given to --params again, on any device."""

from pathlib import Path
from typing import Any

import yaml

from csrun.results.model_dir import replace_text
from csrun.training.config import VERSION
from csrun.user_input.yaml_file import Dumper


class _Dumper(Dumper):
    """The user's code may put any object into the params."""


_Dumper.add_multi_representer(dict, _Dumper.represent_dict)
_Dumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(str(value)))


def write_params(params: dict[str, Any], path: Path) -> None:
    run = params["runconfig"]
    kept = {key: run[key] for key in run if run[key] is not None and key not in ("params", "target_device")}
    replace_text(
        path, yaml.dump({"version": VERSION, **params, "runconfig": kept}, Dumper=_Dumper, sort_keys=False)
    )
