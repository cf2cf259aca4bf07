# FedCMD's protocol on Fashion-MNIST: all 70,000 images pooled, and half of each client's for testing.
rounds: 200
clients: 100
participation: 0.1
eval-every: 40
eval-sampled: 10
data: {source: fashion-mnist, partition: dirichlet, alpha: 0.1, test-share: 0.5, common-per-class: 50}
model: {name: lenet}
train: {lr: 0.01, momentum: 0, batch-size: 32, epochs: 5}
fedavg-ft: {epochs: 5}
