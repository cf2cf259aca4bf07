# FedSAP's two mechanisms against FedProto, with eight trials each on validation images.
preset: cifar10-small
compare:
  methods: [fedsap, fedproto]
  rule: prototype
  tune:
    fedsap.separation: [0.03, 0.1]
    fedsap.scale: [8, 32]
    fedsap.ramp: [linear, sigmoid]
    fedproto.alignment: [0.03, 0.1, 0.3, 0.5, 1, 2, 3, 5]
