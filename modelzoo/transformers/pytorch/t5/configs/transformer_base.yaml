# The base Transformer for translation. docs/t5.md describes the pairs of files that it reads.
train_input:
  data_processor: TransformerDynamicDataProcessor
  src_data_dir: ./pairs/train
  src_vocab_file: ./pairs/vocab.txt
  src_max_sequence_length: 256
  tgt_max_sequence_length: 256
  batch_size: 1024
  shuffle: true

eval_input:
  data_processor: TransformerDynamicDataProcessor
  src_data_dir: ./pairs/eval
  src_vocab_file: ./pairs/vocab.txt
  src_max_sequence_length: 256
  tgt_max_sequence_length: 256
  batch_size: 64
  shuffle: false

model:
  src_vocab_size: 37000  # at least the lines of vocab.txt
  d_model: 512
  d_ff: 2048
  d_kv: 64
  num_heads: 8
  encoder_num_hidden_layers: 6
  decoder_num_hidden_layers: 6
  position_embedding_type: fixed
  norm_type: layernorm
  use_pre_encoder_decoder_layer_norm: false
  use_ffn_bias: true
  use_transformer_initialization: true
  dropout_rate: 0.1
  relu_dropout_rate: 0.0
  use_dropout_outside_residual_path: false
  label_smoothing: 0.1
  mlm_loss_scaling: num_masked
  mixed_precision: true

optimizer:
  optimizer_type: Adam
  betas: [0.9, 0.98]
  learning_rate:
    - {scheduler: Linear, initial_learning_rate: 0.0, end_learning_rate: 0.0007, total_iters: 4000}
    - {scheduler: CosineDecay, initial_learning_rate: 0.0007, end_learning_rate: 0.00014, total_iters: 96000}

runconfig:
  max_steps: 100000
  log_steps: 100
  checkpoint_steps: 10000
  seed: 1
