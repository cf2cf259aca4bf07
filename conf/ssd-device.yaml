# SSD's cross-device protocol on CIFAR-100. Meant for a GPU.
preset: ssd-silo
clients: 50
participation: 0.2
data: {source: cifar100}
