"""The values of `params["runconfig"]["mode"]`."""

TRAIN = "train"
EVAL = "eval"
TRAIN_AND_EVAL = "train_and_eval"
EVAL_ALL = "eval_all"


def get_modes() -> tuple[str, ...]:
    return TRAIN, EVAL, TRAIN_AND_EVAL, EVAL_ALL


def is_valid(mode: str) -> bool:
    return mode in get_modes()
