seed: 0
image_size: 32
classes: [healthy, rust, mildew]
training:
  per_device_train_batch_size: 4
  num_train_epochs: 2
  learning_rate: 0.0005
  logging_steps: 2
