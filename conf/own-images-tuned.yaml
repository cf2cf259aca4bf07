# As own-images, but the sites also improve the encoder together. That takes many times as long.
preset: own-images
method: fedsap-tuned
rounds: 13  # Five on the frozen encoder, six of tuning, and two that end with a classifier.
eval-every: 4
data: {image-size: 168}
model: {rank: 8}
train: {optimizer: adamw, lr: 0.002, augment: shift}  # Augmentation applies where all blocks are tuned.
fedsap-tuned: {alignment: 0}  # Separation alone validated best.
