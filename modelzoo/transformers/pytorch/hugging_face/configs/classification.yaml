# A classifier, from CSV files with the columns text and label.
model: {pretrained: distilbert/distilbert-base-uncased, task: sequence_classification}

train_input: {data: train.csv, batch_size: 16}
eval_input: {data: valid.csv, batch_size: 32}

optimizer: {optimizer_type: AdamW, learning_rate: 3e-5, weight_decay: 0.01, max_gradient_norm: 1.0}

runconfig: {mode: train_and_eval, num_epochs: 3, log_steps: 10, best_metric: accuracy, seed: 1}
