# MNIST with a tenth of the labels.
preset: cifar10-semi
data: {source: mnist, mean: 0.1307, std: 0.3081}
train: {augment: shift}
