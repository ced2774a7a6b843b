"""The zoo's losses, which `model.loss` names. `modelzoo.common.parts.create_loss` says how one is called."""
