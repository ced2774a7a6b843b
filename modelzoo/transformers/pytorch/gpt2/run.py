"""Train or evaluate GPT-2. `python run.py --help` lists the flags."""

from modelzoo.common.pytorch.run_utils import run

if __package__:
    from .data import eval_input_dataloader, train_input_dataloader
    from .model import Gpt2Model
else:
    from data import eval_input_dataloader, train_input_dataloader
    from model import Gpt2Model

if __name__ == "__main__":
    run(Gpt2Model, train_input_dataloader, eval_input_dataloader)
