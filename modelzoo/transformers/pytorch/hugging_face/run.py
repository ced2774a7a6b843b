"""Fine-tune or evaluate a Hugging Face model. `python run.py --help` lists the flags."""

from modelzoo.common.pytorch.run_utils import run

if __package__:
    from .data import eval_input_dataloader, train_input_dataloader
    from .model import HuggingFaceModel
else:
    from data import eval_input_dataloader, train_input_dataloader
    from model import HuggingFaceModel

if __name__ == "__main__":
    run(HuggingFaceModel, train_input_dataloader, eval_input_dataloader)
