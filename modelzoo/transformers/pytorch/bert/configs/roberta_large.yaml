# RoBERTa-Large on cased word pieces, with no next-sentence prediction. Make its data with
# python prepare_data.py TEXT --output_dir data --eval_fraction 0.005 --disable_nsp --max_sequence_length 512
train_input:
  data_processor: BertCSVDynamicMaskDataProcessor
  data_dir: ./data/train
  vocab_file: ./data/vocab.txt
  do_lower: false
  max_sequence_length: 512
  max_predictions_per_seq: 80
  dynamic_mlm_scale: true
  batch_size: 256
  shuffle: true

eval_input:
  data_processor: BertCSVDynamicMaskDataProcessor
  data_dir: ./data/eval
  vocab_file: ./data/vocab.txt
  do_lower: false
  max_sequence_length: 512
  max_predictions_per_seq: 80
  dynamic_mlm_scale: true
  batch_size: 256
  shuffle: false

model:
  vocab_size: 30522
  max_position_embeddings: 512
  hidden_size: 1024
  filter_size: 4096
  num_hidden_layers: 24
  num_heads: 16
  layer_norm_epsilon: 1.0e-5
  dropout_rate: 0.1
  mixed_precision: true
  disable_nsp: true
  mask_padding_in_positional_embed: true

optimizer:
  optimizer_type: AdamW
  betas: [0.9, 0.98]
  weight_decay: 0.01
  max_gradient_norm: 1.0
  learning_rate:
    - {scheduler: Linear, initial_learning_rate: 0.0, end_learning_rate: 0.0001, total_iters: 10000}
    - {scheduler: Linear, initial_learning_rate: 0.0001, end_learning_rate: 0.0, total_iters: 990000}

runconfig:
  max_steps: 1000000
  log_steps: 100
  checkpoint_steps: 10000
  seed: 1
