"""Train or evaluate Llama. `python run.py --help` lists the flags."""

from modelzoo.common.pytorch.run_utils import run

if __package__:
    from .data import eval_input_dataloader, train_input_dataloader
    from .model import LlamaModel
else:
    from data import eval_input_dataloader, train_input_dataloader
    from model import LlamaModel

if __name__ == "__main__":
    run(LlamaModel, train_input_dataloader, eval_input_dataloader)
