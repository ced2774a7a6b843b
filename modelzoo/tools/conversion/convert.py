"""One conversion: read a checkpoint and its config, check them against the real model, and write them."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from csrun import checkpoint
from csrun.checkpoint.lazy import read_all
from csrun.checkpoint.names import weights_in
from csrun.errors import UserError
from csrun.user_input.files import read_json
from csrun.user_input.yaml_file import Dumper, read_yaml
from modelzoo.tools.conversion import hugging_face, releases
from modelzoo.tools.conversion.family import Config, Family
from modelzoo.tools.conversion.fitting import CheckedConfig, fit
from modelzoo.tools.conversion.names import Weights, to_theirs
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
        config = self._read_config(self._config_file(given), None)
        if config.theirs:
            _write({output: partial(hugging_face.write_json, content=config.theirs)})
        else:
            _write({output: partial(self._write_params, config.params)})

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
        config_path = self._config_beside(path) if given_config is None else self._config_file(given_config)
        config = self._read_config(config_path, saved)
        with _about(f"{given}, as --model {self.family.titles[0]} with {config_path}"):
            weights, is_whole = fit(self.family, config, saved, self.source == "hf", drop_unmatched)

        if config.theirs:
            ordered = {name: weights[name] for name in config.wanted if name in weights}
            theirs = to_theirs(self.family.names_for(config.model), ordered)
            theirs |= self.family.their_padding(config.model)
            _write({output: lambda folder: hugging_face.write_folder(folder, config.theirs, theirs, layout)})
            return
        if not is_whole and rest.pop("optimizer", None):
            log.warning(
                "The optimizer's state is left out: it goes by position, and the weights have changed."
            )
        state = {"model": {releases.name_in(self.target, name): weights[name] for name in weights}, **rest}
        as_hdf5 = force_hdf5 or not releases.is_before(self.target, "cs-2.0")
        save = checkpoint.save if as_hdf5 else lambda state, to: hugging_face.write_torch(read_all(state), to)
        _write({output: partial(save, state), params_output: partial(self._write_params, config.params)})
        if self.source == "hf":
            log.info(
                "To train, put your data where train_input in the .yaml says, and give run.py\n"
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

    def _read_config(self, path: Path, weights: Weights | None) -> CheckedConfig:
        content = read_json(path) if self.source == "hf" else read_yaml(path)
        with _about(path):
            if self.source == "hf":
                content = self.family.params(self.family.to_ours(content, weights))
            elif not isinstance(content.get("model"), dict):
                raise UserError("it has no `model` section, so it is not a params file. Check --src-fmt.")
            else:
                content = releases.current_params(self.source, content)
            model, wanted = self.family.check(content)
            theirs = self.family.to_theirs(model) if self.target == "hf" else {}
        return CheckedConfig(content, model, wanted, theirs)

    def _write_params(self, params: Config, path: Path) -> None:
        respelled = releases.params_for(self.target, params)
        text = yaml.dump(respelled, Dumper=Dumper, sort_keys=False, allow_unicode=True)
        path.write_text(_PARAMS_HEADER * (self.source == "hf") + text, encoding="utf-8")

    def _fetch(self, given: Path, *, with_weights: bool) -> Path:
        if self.source == "hf" and hugging_face.is_hub_name(given):
            return hugging_face.download(given, with_weights=with_weights)
        if not os.path.exists(given):  # noqa: PTH110 (Path.exists raises where permission is lacking)
            raise UserError(f"There is no {given}. Check the path.")
        return given

    def _config_file(self, given: Path) -> Path:
        path = self._fetch(given, with_weights=False)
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
