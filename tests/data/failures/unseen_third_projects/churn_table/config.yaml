seed: 0
customers: 162
valid_fraction: 0.2
batch_size: 32
hidden: [24, 12]
dropout: 0.1
learning_rate: 0.005
epochs: 2
