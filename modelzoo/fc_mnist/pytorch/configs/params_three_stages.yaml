# params.yaml with the pipeline cut into three stages, each a process. `make demo` runs this.
train_input:
  data_dir: ./data
  batch_size: 128
  shuffle: true
  drop_last_batch: true

eval_input:
  data_dir: ./data
  batch_size: 200
  shuffle: false
  drop_last_batch: false

model:
  hidden_sizes: [256, 128, 64]
  activation_fn: relu
  dropout: 0.0
  mixed_precision: false
  compute_eval_metrics: true

optimizer:
  optimizer_type: Adam
  learning_rate: 0.001

runconfig:
  max_steps: 1000
  log_steps: 100
  checkpoint_steps: 500
  seed: 1
  num_stages: 3
