# CIFAR-100 with the small batch-norm CNN from scratch, which a CPU can train.
preset: cifar10-small
data: {source: cifar100}
