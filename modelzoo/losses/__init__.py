"""The losses that `model.loss` can name. `modelzoo.common.parts.create_loss` describes their interface."""
