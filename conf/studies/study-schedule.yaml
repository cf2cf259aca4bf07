# The rounds in which the curriculum starts and ends, under strong alignment.
preset: cifar10-small
fedsap: {alignment: 50}
compare:
  methods: [fedsap]
  rule: prototype
  vary: {fedsap.start: [0, 20, 40], fedsap.end: [50, 100]}
