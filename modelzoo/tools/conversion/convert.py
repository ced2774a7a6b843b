"""One conversion: read a checkpoint and its config, check them against the real model, and write them."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from csrun.errors import UserError
from csrun.state import checkpoint
from csrun.state.checkpoint_lazy import read_all, same_values
from csrun.state.checkpoint_names import match_weights, some, weights_in
from csrun.user_input.yaml_file import read_yaml
from modelzoo.tools.conversion import hugging_face, names, releases
from modelzoo.tools.conversion.family import Config, Family
from modelzoo.tools.conversion.names import Weights
from modelzoo.tools.conversion.outputs import refuse_existing, write_new

log = logging.getLogger(__name__)

Writer = Callable[[Path], object]
_SUFFIXES = re.compile(r"(\.(mdl|bin|safetensors|pth?|ckpt|h5|index|json|ya?ml))+$", re.IGNORECASE)
_PARAMS_HEADER = "# Converted from Hugging Face. Put your data in train_input and eval_input.\n"


@dataclass(frozen=True)
class Conversion:
    family: Family
    source: str
    target: str
    output_dir: Path | None

    def __post_init__(self) -> None:
        releases.check_formats(self.source, self.target)

    def config(self, given: Path) -> None:
        output = self._output(given, ".json" if self.target == "hf" else ".yaml")
        refuse_existing(output)
        path = self._config_file(self._fetch(given, with_weights=False))
        params = self._read_params(path, None)
        checked, _ = self.family.check(params, path)
        if self.target == "hf":
            _write({output: partial(hugging_face.write_json, content=self._their_config(checked, path))})
        else:
            _write({output: partial(self._write_params, params)})

    def checkpoint(
        self,
        given: Path,
        given_config: Path | None,
        *,
        drop_unmatched: bool,
        layout: hugging_face.Layout,
        force_hdf5: bool,
    ) -> None:
        output = self._output(given, "" if self.target == "hf" else ".mdl")
        params_output = self._output(given_config or given, ".yaml")
        refuse_existing(*([output] if self.target == "hf" else [output, params_output]))
        path = self._fetch(given, with_weights=True)
        saved, rest = self._read_checkpoint(path)
        config_path = (
            self._config_file(self._fetch(given_config, with_weights=False)) if given_config else None
        )
        config_path = config_path or self._config_beside(path)
        params = self._read_params(config_path, saved)
        checked, wanted = self.family.check(params, config_path)
        their_config = self._their_config(checked, config_path) if self.target == "hf" else None

        with _about(f"{given}, as --model {self.family.titles[0]} with {config_path}"):
            weights, is_whole = self._fit(saved, wanted, drop_unmatched)
        if their_config:
            theirs = names.to_theirs(self.family.names, {n: weights[n] for n in wanted if n in weights})
            _write(
                {
                    output: partial(
                        hugging_face.write_folder, config=their_config, weights=theirs, layout=layout
                    )
                }
            )
            return
        if not is_whole and rest.pop("optimizer", None):
            log.warning(
                "The optimizer's state is left out: it goes by position, and the weights have changed."
            )
        state = {"model": {releases.name_in(self.target, name): weights[name] for name in weights}, **rest}
        as_hdf5 = force_hdf5 or not releases.is_before(self.target, "cs-2.0")
        save = checkpoint.save if as_hdf5 else lambda state, to: hugging_face.write_torch(read_all(state), to)
        _write({output: partial(save, state), params_output: partial(self._write_params, params)})
        if self.source == "hf":
            log.info(
                "To train, put your data in train_input of the .yaml, and give run.py\n"
                "  --params %s --checkpoint_path %s --is_pretrained_checkpoint",
                params_output,
                output,
            )

    def _read_checkpoint(self, path: Path) -> tuple[Weights, dict[str, Any]]:
        """The weights, under today's names of their side, and whatever else the file holds."""
        if self.source == "hf":
            stored = hugging_face.read_weights(path)
            weights = {self.family.their_name(name): tensor for name, tensor in stored.items()}
            return {n: t for n, t in weights.items() if not re.fullmatch(self.family.their_unused, n)}, {}
        if hugging_face.holds_weights(path):
            raise UserError(
                f"{path} is not a .mdl file. Name one, or give --src-fmt hf if it is Hugging Face's."
            )
        content = checkpoint.load_lazily(path)
        if (saved := weights_in(content)) is None:
            raise UserError(f"{path} holds no weights: it should be a state_dict, or have one under 'model'.")
        rest = {} if saved is content else {key: content[key] for key in content if key != "model"}
        return {releases.current_name(str(name)): tensor for name, tensor in saved.items()}, rest

    def _fit(self, saved: Weights, wanted: Mapping[str, torch.Tensor], drop: bool) -> tuple[Weights, bool]:
        """The weights under the model's names, and whether none was absent or left over."""
        left_over: list[str] = []
        if self.source == "hf":
            saved, left_over = names.from_theirs(self.family.names, saved, wanted)
        match = match_weights(saved, wanted)
        extra = match.extra + left_over
        is_head = re.compile(self.family.heads).search
        faults = replace(
            match,
            missing=[name for name in match.missing if not is_head(name)],
            extra=[] if drop else [name for name in extra if not is_head(name)],
        )
        if faults.report():
            only_extra = not faults.missing and not faults.reshaped
            remedy = "add --drop-unmatched-keys" if only_extra else "--src-fmt"
            raise UserError(
                f"they do not fit. Weights{faults.report()}\nCheck --model and --config, or {remedy}."
            )
        if extra:
            log.warning("Left out, because this model does not have them: %s.", some(extra))
        if match.missing:
            log.warning("Not in the checkpoint, so they start at random: %s.", some(match.missing))
        weights = dict(match.fitting)
        for tied in names.ties(wanted):
            present = [name for name in tied if name in weights]
            for other in present[1:]:
                if not same_values(weights[present[0]], weights[other]):
                    raise UserError(f"the params tie {other} to {present[0]}, but their values differ.")
            if present:
                weights |= dict.fromkeys(tied, weights[present[0]])
        return weights, not extra and not match.missing

    def _read_params(self, path: Path, weights: Weights | None) -> Config:
        if self.source != "hf":
            params = read_yaml(path)
            if not isinstance(params.get("model"), dict):
                raise UserError(
                    f"{path} has no `model` section, so it is not a params file. Check --src-fmt."
                )
            return params
        theirs = hugging_face.read_json(path)
        with _about(path):
            return self.family.params(self.family.to_ours(theirs, weights))

    def _their_config(self, checked: Any, path: Path) -> Config:
        with _about(path):
            return self.family.to_theirs(checked)

    def _write_params(self, params: Config, path: Path) -> None:
        text = yaml.safe_dump(releases.params_for(self.target, params), sort_keys=False, allow_unicode=True)
        path.write_text(_PARAMS_HEADER * (self.source == "hf") + text, encoding="utf-8")

    def _fetch(self, given: Path, *, with_weights: bool) -> Path:
        if self.source == "hf" and hugging_face.is_hub_name(given):
            return hugging_face.download(given, with_weights=with_weights)
        if not os.path.exists(given):  # noqa: PTH110 (Path.exists raises where permission is lacking)
            raise UserError(f"There is no {given}. Check the path.")
        return given

    def _config_file(self, path: Path) -> Path:
        return path / hugging_face.CONFIG if self.source == "hf" and path.is_dir() else path

    def _config_beside(self, path: Path) -> Path:
        folder = path if path.is_dir() else path.parent
        usual = ["train/params_train.yaml", "train/params_train_and_eval.yaml", f"{path.stem}.yaml"]
        found = [folder / name for name in ([hugging_face.CONFIG] if self.source == "hf" else usual)]
        if len(found := [each for each in found if each.exists()]) != 1:
            raise UserError(f"Give the config of {path} with --config: there is no single one beside it.")
        return found[0]

    def _output(self, given: Path, suffix: str) -> Path:
        is_remote = self.source == "hf" and hugging_face.is_hub_name(given)
        if given.name in ("", ".."):
            given = given.resolve()
        folder = self.output_dir or (Path() if is_remote else given.parent)
        return folder / f"{_SUFFIXES.sub('', given.name)}_to_{self.target}{suffix}"


def _write(writers: Mapping[Path, Writer]) -> None:
    write_new(writers)
    for path in writers:
        log.info("Wrote %s", path)


@contextmanager
def _about(subject: object) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{subject}: {error}") from None
