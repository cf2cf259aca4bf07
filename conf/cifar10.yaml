# FedProto's protocol on CIFAR-10: an ImageNet ResNet-18, fine-tuned at 32 pixels.
# The weights are torchvision's, as there: timm's newer a1_in1k hardly train under plain SGD.
# Its code draws the first layer afresh; here that layer is pretrained too.
rounds: 110
clients: 20
eval-every: 5
data: {source: cifar10, ways: 3, shots: 100, spread: 1, image-size: 32}
model: {name: timm/resnet18.tv_in1k, frozen: false}
train: {lr: 0.01, momentum: 0.5, batch-size: 32, drop-last: true, augment: flip-shift}
# Both were chosen by study-paper-tuning.
fedproto: {alignment: 0.1}
fedsap: {alignment: 1, separation: 1, scale: 16}
