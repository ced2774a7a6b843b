# The architecture of Llama 3.2 1B, with a generic schedule for pre-training. Make its data with prepare_data.py and
# --tokenizer meta-llama/Llama-3.2-1B --max_sequence_length 8192 --eval_fraction 0.005
train_input:
  data_processor: GptHDF5MapDataProcessor
  data_dir: ./data/train
  max_sequence_length: 8192
  batch_size: 512
  shuffle: true

eval_input:
  data_processor: GptHDF5MapDataProcessor
  data_dir: ./data/eval
  max_sequence_length: 8192
  batch_size: 32

model:
  vocab_size: 128256
  max_position_embeddings: 131072
  hidden_size: 2048
  filter_size: 8192
  num_hidden_layers: 16
  num_heads: 32
  attention_module: multiquery_attention
  extra_attention_params: {num_kv_groups: 8}
  position_embedding_type: rotary
  rotary_dim: 64  # the whole head
  rope_theta: 500000.0
  pos_scaling_type: llama3
  pos_scaling_factor: 32.0
  pos_scaling_extra_args: {original_max_position_embeddings: 8192, low_freq_factor: 1.0, high_freq_factor: 4.0}
  nonlinearity: swiglu
  norm_type: rmsnorm
  layer_norm_epsilon: 1.0e-5
  share_embedding_weights: true
  use_projection_bias_in_attention: false
  use_ffn_bias_in_attention: false
  use_ffn_bias: false
  dropout_rate: 0.0
  mixed_precision: true

optimizer:
  optimizer_type: AdamW
  betas: [0.9, 0.95]
  weight_decay: 0.1
  max_gradient_norm: 1.0
  learning_rate:
    - {scheduler: Linear, initial_learning_rate: 0.0, end_learning_rate: 3.0e-4, total_iters: 2000}
    - {scheduler: CosineDecay, initial_learning_rate: 3.0e-4, end_learning_rate: 3.0e-5, total_iters: 48000}

runconfig:
  max_steps: 50000  # 210 billion tokens
  log_steps: 10
  checkpoint_steps: 1000
  eval_frequency: 1000
  seed: 1
