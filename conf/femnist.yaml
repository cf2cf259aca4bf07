# FedProto's protocol on FEMNIST, at the images' own 28 pixels; its code enlarges them to 128.
rounds: 120
clients: 20
eval-every: 5
data: {source: femnist, ways: 3, shots: 100, spread: 1, mean: 0.96, std: 0.16}
model: {name: cnn}
train: {lr: 0.01, momentum: 0.5, batch-size: 8, drop-last: true}
