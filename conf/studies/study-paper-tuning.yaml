# Five trials each for FedSAP and FedProto in the papers' setting, with fewer clients and rounds.
preset: cifar10
clients: 10
rounds: 12
eval-every: 2
data: {common-per-class: 1}
compare:
  methods: [fedsap, fedproto]
  rule: prototype
  seeds: 1
  trials:
    - {method.alignment: 0.1, fedsap.separation: 0.1, fedsap.scale: 32}
    - {fedsap.alignment: 1, fedsap.separation: 1, fedsap.scale: 8, fedproto.alignment: 0.03}
    - {fedsap.alignment: 1, fedsap.separation: 1, fedsap.scale: 16, fedproto.alignment: 0.3}
    - {fedsap.alignment: 1, fedsap.separation: 1, fedsap.scale: 32, fedproto.alignment: 1}
    - {fedsap.alignment: 10, fedsap.separation: 1, fedsap.scale: 16, fedproto.alignment: 1, fedproto.sphere: true}
