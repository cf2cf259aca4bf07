# CIFAR-10 with a tenth of the labels. Alignment is complete when pseudo-labelling starts.
preset: cifar10-small
rounds: 60
data: {labelled: 0.1}
train: {epochs: 5, batch-size: 15}
fedsap: {start: 6, end: 30}
