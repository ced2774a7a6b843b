# T5-small as published, with 60 million weights.
# Make its data with
#   python prepare_data.py TEXT_FILES --output_dir data --eval_fraction 0.005 --tokenizer google-t5/t5-small
train_input:
  data_processor: T5DynamicDataProcessor
  src_data_dir: ./data/train
  src_vocab_file: ./data/vocab.txt
  src_max_sequence_length: 512
  tgt_max_sequence_length: 114
  pack_sequences: true
  batch_size: 128
  shuffle: true

eval_input:
  data_processor: T5DynamicDataProcessor
  src_data_dir: ./data/eval
  src_vocab_file: ./data/vocab.txt
  src_max_sequence_length: 512
  tgt_max_sequence_length: 114
  pack_sequences: true
  batch_size: 128
  shuffle: false

model:
  src_vocab_size: 32028  # 32,000 word pieces and 28 spare rows: with the sentinels, the published 32,128
  extra_ids: 100
  d_model: 512
  d_ff: 2048
  d_kv: 64
  num_heads: 8
  encoder_num_hidden_layers: 6
  decoder_num_hidden_layers: 6
  encoder_nonlinearity: relu
  norm_type: rmsnorm
  layer_norm_epsilon: 1.0e-6
  dropout_rate: 0.1
  mlm_loss_scaling: num_masked
  mixed_precision: true

optimizer:
  optimizer_type: Adafactor
  learning_rate:
    - {scheduler: InverseSquareRootDecay, warmup_steps: 10000}

runconfig:
  max_steps: 524288
  log_steps: 100
  checkpoint_steps: 10000
  seed: 1
