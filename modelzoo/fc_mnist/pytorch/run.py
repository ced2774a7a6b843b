"""Train or evaluate fc_mnist. `python run.py --help` lists the flags."""

from modelzoo.common.pytorch.run_utils import run

if __package__:
    from .data import get_eval_dataloader, get_train_dataloader
    from .model import MNISTModel
else:
    from data import get_eval_dataloader, get_train_dataloader
    from model import MNISTModel

if __name__ == "__main__":
    run(MNISTModel, get_train_dataloader, get_eval_dataloader)
