model: {name: distilbert/distilbert-base-uncased, num_labels: 4, max_length: 128}
train_input: {file: train.csv, batch_size: 16}
eval_input: {file: valid.csv, test_file: test.csv, batch_size: 32}

optimizer:
  optimizer_type: AdamW
  learning_rate: 3e-5
  weight_decay: 0.01
  max_gradient_norm: 1.0
  groups:
    - {params: "*classifier.*", learning_rate_factor: 10}  # the new layers

runconfig:
  mode: train_and_eval
  num_epochs: 5
  eval_frequency: 25
  log_steps: 5
  best_metric: accuracy
  early_stopping_patience: 2
  seed: 1
