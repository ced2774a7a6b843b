# More pre-training of an encoder on your own text.
model: {pretrained: distilbert/distilbert-base-uncased, task: masked_lm}

train_input: {data: train.txt, batch_size: 16}
eval_input: {data: valid.txt, batch_size: 16}

optimizer: {optimizer_type: AdamW, learning_rate: 5e-5, weight_decay: 0.01, max_gradient_norm: 1.0}

runconfig: {mode: train_and_eval, num_epochs: 3, log_steps: 10, seed: 1}
