# The CIFAR-10 protocol on CIFAR-100.
preset: cifar10
data: {source: cifar100}
