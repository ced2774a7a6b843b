"""Build the data processor and the loss that a params file names."""

import inspect
from collections.abc import Mapping
from typing import Any

from csrun.errors import UserError
from modelzoo.common.registry import registry

__all__ = ["create_loss", "create_processor"]


def create_processor(
    params: Mapping[str, Any], section: str, default: str | None = None, **offered: Any
) -> Any:
    """Return `Class(params[section])` for the section's `data_processor`, or else for `default`.

        create_processor(params, "train_input", "GptHDF5DataProcessor", vocab_size=50257).create_dataloader()

    The class also gets those of `section=` and `offered` that its constructor names. Rely on nothing but
    `create_dataloader()` in the result, as it may be a user's.
    """
    if not params.get(section):
        raise UserError(f"This mode needs the section {section} in the params.")
    name = params[section].get("data_processor") or default
    if name is None:
        raise UserError(f"{section}.data_processor is missing.")
    processor = registry.get_datasetprocessor_class(name)
    wanted = list(inspect.signature(processor).parameters)[1:]
    offered = {"section": section, **offered}
    return processor(params[section], **{key: offered[key] for key in wanted if key in offered})


def create_loss(name: str, params: Mapping[str, Any], /, **offered: Any) -> Any:
    """Build the loss `name`. Its constructor gets the keys of `params["model"]` that it names.

        self.loss = create_loss(config.loss, params, **dict(config))

    `offered` adds to those keys and wins over them, which is how the defaults get there.

    A loss is an `nn.Module` that returns a scalar. A model that predicts tokens calls
    `loss(logits, labels, mask)`, with logits [batch, positions, vocabulary], int64 labels and a float mask
    [batch, positions]. A classifier calls `loss(logits, labels)`. What else a model has to give, such as a
    second head's logits, goes by keyword. Metrics stay in the model, so they mean the same with any loss.
    """
    loss = registry.get_loss_class(name)
    settings = {**(params.get("model") or {}), **offered}
    arguments = {}
    for key, parameter in inspect.signature(loss).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if key in settings:
            arguments[key] = settings[key]
        elif parameter.default is parameter.empty:
            raise UserError(f"The loss {name} takes {key}, but model.{key} is missing.")
    return loss(**arguments)
