# The cifar10 preset with a tenth of the labels. So few cannot teach the encoder anew, so it
# keeps its batch-norm statistics and learns slowly.
preset: cifar10
rounds: 16
eval-every: 2
data: {labelled: 0.1}
train: {lr: 0.001, epochs: 3, batch-size: 15, drop-last: false, batch-norm: keep}
semi: {start: 4, end: 5}
