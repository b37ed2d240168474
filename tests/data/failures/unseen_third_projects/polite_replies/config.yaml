seed: 0
lora:
  r: 4
  lora_alpha: 8
  target_modules: all-linear
  task_type: CAUSAL_LM
common:
  per_device_train_batch_size: 4
  max_length: 32
  logging_steps: 2
  save_strategy: "no"
  report_to: none
  use_cpu: true
  bf16: false
supervised:
  max_steps: 6
  learning_rate: 0.01
  completion_only_loss: true
  neftune_noise_alpha: 1.0
preference:
  max_steps: 6
  learning_rate: 0.005
  beta: 0.2
  warmup_steps: 2
