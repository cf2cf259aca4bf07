# For your own images: fedsap run own-images data.source=FOLDER
method: fedlda
data: {partition: auto}
model: {name: hf/facebook/dinov2-small, frozen: true}
