"""Build the data processor and the loss that a params file names."""

import inspect
from collections.abc import Mapping
from typing import Any

from csrun.errors import UserError
from modelzoo.common.registry import registry

__all__ = ["create_loss", "create_processor"]


def create_processor(
    params: Mapping[str, Any], section: str, default: str | None = None, **settings: Any
) -> Any:
    """Construct the section's `data_processor`, or `default` if it names none, from `params[section]`.

        create_processor(params, "train_input", "GptHDF5DataProcessor", vocab_size=50257).create_dataloader()

    The constructor also gets `section` and each of `settings`, if it has a parameter of that name. The class
    may be a user's, so rely only on its `create_dataloader()`.
    """
    if not params.get(section):
        raise UserError(f"This mode needs the section {section} in the params.")
    name = params[section].get("data_processor") or default
    if name is None:
        raise UserError(f"{section}.data_processor is missing.")
    processor = registry.get_datasetprocessor_class(name)
    wanted = list(inspect.signature(processor).parameters)[1:]
    settings = {"section": section, **settings}
    return processor(params[section], **{key: settings[key] for key in wanted if key in settings})


def create_loss(name: str, params: Mapping[str, Any], /, **settings: Any) -> Any:
    """Construct the registered loss `name`.

        self.loss = create_loss(config.loss, params, **dict(config))

    The constructor gets the keys of `params["model"]` that it has parameters for. `settings` override those
    keys; a model passes its validated config there, so that the loss also gets the defaults.

    A loss is an `nn.Module` that returns a scalar. A model that predicts tokens calls `loss(logits, labels,
    mask)`, with logits [batch, positions, vocabulary], int64 labels and a float mask [batch, positions]. A
    classifier calls `loss(logits, labels)`. Anything else, such as a second head's logits, is passed by
    keyword. Metrics are computed in the model, so they mean the same with any loss.
    """
    loss = registry.get_loss_class(name)
    settings = {**(params.get("model") or {}), **settings}
    arguments = {}
    for key, parameter in inspect.signature(loss).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if key in settings:
            arguments[key] = settings[key]
        elif parameter.default is parameter.empty:
            raise UserError(f"The loss {name} takes {key}, but model.{key} is missing.")
    return loss(**arguments)
