# Each of FedSAP's mechanisms alone, under strong alignment. With neither, it is FedProto.
preset: cifar10-small
fedsap: {alignment: 50}
compare:
  methods: [fedsap]
  rule: prototype
  vary: {fedsap.ramp: [linear, constant], fedsap.separation: [0.1, 0]}
