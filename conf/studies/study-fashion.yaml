# Every method that trains on labels from scratch, on a Fashion-MNIST setting that a CPU can afford.
preset: fashion-dirichlet
rounds: 20
clients: 20
participation: 1
eval-every: 4
eval-sampled: 0
train: {epochs: 1, momentum: 0.5}
fedavg-ft: {epochs: 1}
compare:
  seeds: 1
  methods: [fedsap, fedproto, fedtgp, fedmps, fedavg, fedprox, moon, fedavg-ft, fedper, fedrep, ditto, fednh, fedpac, fedcmd]
