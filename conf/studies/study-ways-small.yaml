# Three, four and five classes a client on CIFAR-10, with the small CNN.
preset: cifar10-small
compare:
  methods: [fedsap, fedproto]
  rule: prototype
  vary: {data.ways: [3, 4, 5]}
