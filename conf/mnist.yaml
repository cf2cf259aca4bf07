# FedProto's protocol on MNIST: 3-way 100-shot, with 2 to 5 classes at a client.
rounds: 100
clients: 20
eval-every: 5
data: {source: mnist, ways: 3, shots: 100, spread: 2, mean: 0.1307, std: 0.3081}
model: {name: cnn}
train: {lr: 0.01, momentum: 0.5, batch-size: 8, drop-last: true}
