"""Each optimizer with the settings that it takes, at the Model Zoo's defaults."""

from typing import Any

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0}

DEFAULTS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "weight_decay": 0.0},
    "Adam": {**_ADAM, "amsgrad": False},
    "AdamW": {**_ADAM, "amsgrad": False, "correct_bias": True},
    "Adamax": _ADAM,
    "RAdam": _ADAM,
    "NAdam": {**_ADAM, "momentum_decay": 0.004},
    "Lamb": {**_ADAM, "adam": False},
    "Lion": {"betas": (0.9, 0.99), "weight_decay": 0.0},
    "Adafactor": {
        "eps": (1e-30, 1e-3),
        "clip_threshold": 1.0,
        "decay_rate": -0.8,
        "beta1": None,
        "scale_parameter": True,
        "relative_step": False,
        "warmup_init": False,
        "weight_decay": 0.0,
    },
    "Adadelta": {"rho": 0.9, "eps": 1e-6, "weight_decay": 0.0},
    "Adagrad": {"lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-6, "weight_decay": 0.0},
    "RMSprop": {"alpha": 0.99, "eps": 1e-8, "momentum": 0.0, "centered": False, "weight_decay": 0.0},
    "ASGD": {"lambd": 1e-4, "alpha": 0.75, "t0": 1e6, "weight_decay": 0.0},
    "Rprop": {"etas": (0.5, 1.2), "step_sizes": (1e-6, 50.0)},
}

# Releases 1.x give each half of these pairs its own key.
HALVES = {
    "betas": ("beta1", "beta2"),
    "eps": ("eps1", "eps2"),
    "etas": ("eta1", "eta2"),
    "step_sizes": ("step_size_min", "step_size_max"),
}
