# BERT-Large for three epochs of GLUE's MNLI. Start from pre-trained weights, with their vocab_file:
# python run.py --params THIS_FILE --checkpoint_path PRETRAINED.mdl --is_pretrained_checkpoint
train_input:
  data_processor: MNLIDataProcessor
  data_dir: ./data/MNLI
  vocab_file: ../../data/vocab.txt
  do_lower: true
  max_sequence_length: 128
  batch_size: 32
  shuffle: true

eval_input:
  data_processor: MNLIDataProcessor
  data_dir: ./data/MNLI
  vocab_file: ../../data/vocab.txt
  do_lower: true
  max_sequence_length: 128
  batch_size: 32
  shuffle: false

model:
  vocab_size: 30522
  max_position_embeddings: 512
  hidden_size: 1024
  filter_size: 4096
  num_hidden_layers: 24
  num_heads: 16
  layer_norm_epsilon: 1.0e-12
  dropout_rate: 0.1
  mixed_precision: true
  pooler_nonlinearity: tanh
  problem_type: single_label_classification
  num_labels: 3
  task_dropout: 0.1

optimizer:
  optimizer_type: AdamW
  weight_decay: 0.01
  max_gradient_norm: 1.0
  learning_rate:
    - {scheduler: Linear, initial_learning_rate: 0.0, end_learning_rate: 2.0e-5, total_iters: 3680}
    - {scheduler: Linear, initial_learning_rate: 2.0e-5, end_learning_rate: 0.0, total_iters: 33120}

runconfig:
  max_steps: 36800
  log_steps: 100
  checkpoint_steps: 9200
  seed: 1
