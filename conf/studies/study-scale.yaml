# The scale of the separation loss.
preset: cifar10-small
compare:
  methods: [fedsap]
  rule: prototype
  vary: {fedsap.scale: [4, 8, 16, 32, 64]}
