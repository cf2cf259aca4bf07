# For your own images: fedsap run own-images data.source=FOLDER
method: fedlda
fedlda: {trust: auto}
data: {partition: auto, image-size: 224}
model: {name: hf/facebook/dinov2-small, precision: auto}
# Only for methods that train an adapter, such as method=fedsap.
train: {batch-size: 32}
compare: {rule: model}  # The classifier that predict uses.
