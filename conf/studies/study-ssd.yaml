# SSD, each of its two parts alone, and FedAlignUniform, which has neither.
preset: ssd-small
compare:
  methods: [ssd]
  rule: linear-probe
  vary: {ssd.scaling: [1, 0], ssd.distillation: [0.1, 0]}
