"""Write a run's model and tokenizer as a folder that `from_pretrained` loads."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from csrun.checkpoint.training_state import TrainingState
from csrun.config.runconfig import RunConfig
from csrun.errors import UserError
from csrun.results.model_dir import ModelDir, writing
from csrun.results.saved_params import read_saved_params
from csrun.trainer import checkpoints
from csrun.user_input.files import expanded
from csrun.user_input.flags import FlagParser
from modelzoo.transformers.data_processing.preparing.command_line import run_tool
from modelzoo.transformers.data_processing.preparing.tokenization import load_tokenizer

if __package__:
    from .model import HuggingFaceModel
else:
    from model import HuggingFaceModel


def main(arguments: Sequence[str] | None = None) -> None:
    parser = FlagParser(description=__doc__)
    flag = parser.add_argument
    flag("output_dir", type=expanded, metavar="FOLDER", help="a new or empty folder")
    flag("-o", "--model_dir", type=expanded, default="model_dir", metavar="DIR", help="default: model_dir")
    flag(
        "--checkpoint_path", type=expanded, metavar="FILE", help="default: the run's best, or else its newest"
    )
    flag("--adapter", action="store_true", help="write only the LoRA adapter, and not the merged model")
    run_tool(lambda: export(**vars(parser.parse_args(arguments))))


def export(output_dir: Path, model_dir: Path, checkpoint_path: Path | None, adapter: bool) -> None:
    params = read_saved_params(ModelDir(model_dir), "train")
    if "pretrained" not in (params.get("model") or {}):
        raise UserError(f"{model_dir} holds no training run of this model. Name one with --model_dir.")
    if adapter and params["model"].get("lora") is None:
        raise UserError("--adapter needs a run with model.lora. Leave the flag out.")
    if output_dir.exists() and not (output_dir.is_dir() and not any(output_dir.iterdir())):
        raise UserError(f"{output_dir} already exists. Remove it, or name another folder.")
    run = RunConfig(mode="eval", model_dir=model_dir, checkpoint_path=checkpoint_path)
    checkpoints.check_checkpoint_path(run)
    (path,) = checkpoints.find_checkpoints(run)
    wrapper = HuggingFaceModel(params)
    checkpoints.restore(checkpoints.read_checkpoint(path), TrainingState(wrapper, None, 0), run)
    model = wrapper.model.merge_and_unload() if wrapper.config.lora and not adapter else wrapper.model

    inputs = params.get("train_input") or {}
    tokenizer = load_tokenizer(inputs.get("tokenizer") or wrapper.config.pretrained).loaded
    tokenizer.chat_template = inputs.get("chat_template") or tokenizer.chat_template
    with (
        writing(output_dir, "Name a folder that you may write to and that has room."),
        tempfile.TemporaryDirectory(prefix=".partial-", dir=output_dir.absolute().parent) as staging,
    ):
        # An adapter alone would lack the names of the classes, which are in the config.
        for part in (model, model.config, tokenizer) if wrapper.labels else (model, tokenizer):
            part.save_pretrained(Path(staging, "model"))

        Path(staging, "model").replace(output_dir)
    print(f"Wrote {path} to {output_dir}")


if __name__ == "__main__":
    main()
