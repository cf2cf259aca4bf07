# The setting that speed is measured on: PFLlib's network and optimiser, evaluated every round.
method: fedproto
rounds: 20
clients: 20
data: {source: fashion-mnist, ways: 3, shots: 100}
model: {name: cnn-wide}
train: {lr: 0.005, momentum: 0, batch-size: 10}
