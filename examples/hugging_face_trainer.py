"""Hugging Face's Trainer, with gradient accumulation and a collator that pads each batch.

A small BERT learns which lines of Python's language reference are indented. Only two lines mention csrun.
"""

import argparse
from pydoc_data.topics import topics

import transformers

import csrun

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--dropout", type=float, default=0.1)
options = parser.parse_args()
transformers.set_seed(0)

tokenizer = transformers.ByT5Tokenizer()  # it needs no files
lines = [line for text in topics.values() for line in text.splitlines() if line.strip()][::4]
samples = [{**tokenizer(line.strip()[:100]), "label": int(line.startswith(" "))} for line in lines]

config = transformers.BertConfig(
    vocab_size=len(tokenizer),
    hidden_size=64,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    hidden_dropout_prob=options.dropout,
    attention_probs_dropout_prob=options.dropout,
)
model = transformers.BertForSequenceClassification(config)
model = csrun.compile(model)


def accuracy(result: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()}


arguments = transformers.TrainingArguments(
    "trainer_output",
    max_steps=options.steps,
    per_device_train_batch_size=16,
    per_device_eval_batch_size=16,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    use_cpu=True,
)
trainer = transformers.Trainer(
    model,
    arguments,
    data_collator=transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8),
    train_dataset=samples[64:],
    eval_dataset=samples[:64],
    compute_metrics=accuracy,
)
trainer.train()
print(trainer.evaluate())
