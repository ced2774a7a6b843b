# LoRA on chats. docs/hugging-face.md walks through it.
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  task: causal_lm
  lora: {r: 8}

train_input: {data: chats.jsonl, batch_size: 8, max_sequence_length: 128}

optimizer: {optimizer_type: AdamW, learning_rate: 1e-3, max_gradient_norm: 1.0}

runconfig: {max_steps: 30, log_steps: 5, seed: 1}
