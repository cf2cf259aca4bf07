# CIFAR-10 with the small batch-norm CNN from scratch, which a CPU can train.
rounds: 100
clients: 20
eval-every: 5
data: {source: cifar10, ways: 3, shots: 100, std: 0.25}
model: {name: cnn-bn}
train: {lr: 0.01, momentum: 0.5, batch-size: 16, augment: flip-shift}
