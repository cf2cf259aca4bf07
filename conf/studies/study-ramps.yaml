# The shape of the curriculum, under strong alignment.
preset: cifar10-small
fedsap: {alignment: 50}
compare:
  methods: [fedsap]
  rule: prototype
  vary: {fedsap.ramp: [linear, cosine, sigmoid, step, constant]}
