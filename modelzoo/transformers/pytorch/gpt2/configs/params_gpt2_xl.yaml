# GPT-2 xl, 1.56B weights. Make its data with prepare_data.py and the flags
# --tokenizer openai-community/gpt2 --max_sequence_length 1024 --eval_fraction 0.005
train_input:
  data_processor: GptHDF5MapDataProcessor
  data_dir: ./data/train
  batch_size: 32
  shuffle: true

eval_input:
  data_processor: GptHDF5MapDataProcessor
  data_dir: ./data/eval
  batch_size: 32

model:
  vocab_size: 50257
  max_position_embeddings: 1024
  hidden_size: 1600
  filter_size: 6400
  num_hidden_layers: 48
  num_heads: 25
  nonlinearity: gelu_new
  dropout_rate: 0.1
  mixed_precision: true

optimizer:
  optimizer_type: AdamW
  betas: [0.9, 0.95]
  eps: 1.0e-8
  weight_decay: 0.1
  max_gradient_norm: 1.0
  learning_rate:
    - {scheduler: Linear, initial_learning_rate: 0.0, end_learning_rate: 2.0e-4, total_iters: 2000}
    - {scheduler: CosineDecay, initial_learning_rate: 2.0e-4, end_learning_rate: 2.0e-5, total_iters: 298000}

runconfig:
  max_steps: 300000
  log_steps: 100
  checkpoint_steps: 10000
  eval_frequency: 10000
  seed: 1
