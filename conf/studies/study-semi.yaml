# Pseudo-labels against the labelled images alone.
preset: cifar10-semi
compare:
  methods: [fedsap, fedproto]
  vary: {semi.weight: [0, 1]}
