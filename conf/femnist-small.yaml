# FEMNIST with the small batch-norm CNN. Letters are neither mirrored nor shifted.
preset: cifar10-small
data: {source: femnist, mean: 0.96, std: 0.16}
train: {augment: none}
