# SSD with the small batch-norm CNN, gentler views and a short schedule, which a CPU can train.
preset: ssd-silo
rounds: 20
data: {mean: 0.5, std: 0.25}
model: {name: cnn-bn, features: 128}
train: {epochs: 1}
label-free: {crop: 0.3, colour: 0.4, fine-tune-epochs: 20}
