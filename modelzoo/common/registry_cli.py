"""List the registered models, losses and data processors, or describe one model."""

import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__ and sys.path[0] == str(Path(__file__).resolve().parent):
    del sys.path[0]  # otherwise a user's `import config` would find this folder's config.py

from csrun.errors import UserError
from csrun.user_input.flags import FlagParser
from modelzoo.common.discovery import KINDS, PATHS_VARIABLE
from modelzoo.common.registry import registry


def main(arguments: Sequence[str] | None = None) -> None:
    parser = FlagParser(description=__doc__, epilog=f"The folders in {PATHS_VARIABLE} are searched too.")
    flag = parser.add_argument
    flag("--list_models", action="store_true", help="print the names of the models")
    flag("--list_losses", action="store_true", help="print the names of the losses")
    flag("--list_datasetprocessor", action="store_true", help="print the names of the data processors")
    flag("--model", metavar="NAME", help="print its class, data processors and folder")
    for kind in KINDS:
        flag(f"--{kind}", metavar="DIR", action="append", default=[], help="also search this folder")
    try:
        options = parser.parse_args(arguments)
        for kind in KINDS:
            for folder in getattr(options, kind):
                registry.register_paths(kind, folder)
        answers: list[object] = []
        if options.list_models:
            answers.append(registry.list_models())
        if options.list_losses:
            answers.append(registry.list_loss())
        if options.list_datasetprocessor:
            answers.append(registry.list_datasetprocessor(options.model))
        elif options.model is not None:
            answers.append(_describe(registry.resolve_name("model", options.model)))
    except UserError as error:
        sys.exit(f"error: {error}")
    print(*answers or [parser.format_help().rstrip()], sep="\n")


def _describe(name: str) -> str:
    return (
        f"Model: {name}\n"
        f"\tclass: {registry.get_model_class(name)}\n"
        f"\tdataset processor: {registry.list_datasetprocessor(name)}\n"
        f"\tdataset: {registry.list_dataset(name)}\n"
        f"\tRun Path: {registry.get_run_path(name)}"
    )


if __name__ == "__main__":
    main()
