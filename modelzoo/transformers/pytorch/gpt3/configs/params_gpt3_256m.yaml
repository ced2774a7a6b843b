# Cerebras-GPT 256M. Make its data with prepare_data.py and the flags
# --tokenizer openai-community/gpt2 --max_sequence_length 2048 --eval_fraction 0.005
train_input:
  data_processor: GptHDF5MapDataProcessor
  data_dir: ./data/train
  batch_size: 264
  shuffle: true

eval_input:
  data_processor: GptHDF5MapDataProcessor
  data_dir: ./data/eval
  batch_size: 120

model:
  vocab_size: 50257
  max_position_embeddings: 2048
  hidden_size: 1088
  filter_size: 4352
  num_hidden_layers: 14
  num_heads: 17
  dropout_rate: 0.0
  loss_scaling: batch_size
  loss_weight: 0.00048828125  # 1 / 2048
  mixed_precision: true

optimizer:
  optimizer_type: AdamW
  betas: [0.9, 0.95]
  eps: 1.0e-8
  weight_decay: 0.1
  max_gradient_norm: 1.0
  learning_rate:  # the warm-up lasts 375 million tokens
    - {scheduler: Linear, initial_learning_rate: 0.0, end_learning_rate: 6.0e-4, total_iters: 693}
    - {scheduler: Linear, initial_learning_rate: 6.0e-4, end_learning_rate: 6.0e-5, total_iters: 8775}

runconfig:
  max_steps: 9468  # 20 tokens for each weight
  log_steps: 10
  checkpoint_steps: 1000
  eval_frequency: 1000
  seed: 1
