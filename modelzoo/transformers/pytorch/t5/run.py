"""Train or evaluate T5. `python run.py --help` lists the flags."""

from modelzoo.common.pytorch.run_utils import run

if __package__:
    from .data import eval_input_dataloader, train_input_dataloader
    from .model import T5ForConditionalGenerationModel
else:
    from data import eval_input_dataloader, train_input_dataloader
    from model import T5ForConditionalGenerationModel

if __name__ == "__main__":
    run(T5ForConditionalGenerationModel, train_input_dataloader, eval_input_dataloader)
