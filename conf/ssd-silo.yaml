# SSD's cross-silo protocol on CIFAR-10. Meant for a GPU.
method: ssd
rounds: 100
clients: 10
eval-every: 10
data: {source: cifar10, partition: dirichlet, alpha: 0.1, mean: 0, std: 1}
model: {name: resnet18}
train: {lr: 0.1, momentum: 0.9, weight-decay: 0.0001, batch-size: 128, epochs: 5}
