# The CIFAR-10 protocol on CIFAR-100. Meant for a GPU.
preset: cifar10
data: {source: cifar100}
