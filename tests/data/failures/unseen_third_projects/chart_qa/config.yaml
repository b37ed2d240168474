seed: 0
vision:
  image_size: 32
  patch_size: 8
processor:
  vision_feature_select_strategy: default
  image_token: "<image>"
training:
  per_device_train_batch_size: 2
  max_steps: 4
  learning_rate: 0.001
  logging_steps: 1
  remove_unused_columns: false
