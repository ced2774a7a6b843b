# A summariser, from parquet files with the columns article and summary.
model: {pretrained: google-t5/t5-small, task: seq2seq}

train_input: &input
  data: train.parquet
  prompt_key: article
  completion_key: summary
  prompt_prefix: "summarize: "
  batch_size: 8
eval_input: {<<: *input, data: valid.parquet}

optimizer: {optimizer_type: AdamW, learning_rate: 3e-4, max_gradient_norm: 1.0}

runconfig: {mode: train_and_eval, num_epochs: 3, log_steps: 10, seed: 1}
