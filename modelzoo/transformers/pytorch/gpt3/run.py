"""Train or evaluate GPT-3. `python run.py --help` lists the flags."""

from modelzoo.common.pytorch.run_utils import run

if __package__:
    from .data import eval_input_dataloader, train_input_dataloader
    from .model import Gpt3Model
else:
    from data import eval_input_dataloader, train_input_dataloader
    from model import Gpt3Model

if __name__ == "__main__":
    run(Gpt3Model, train_input_dataloader, eval_input_dataloader)
