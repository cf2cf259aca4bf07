# Three, four and five classes a client on CIFAR-10, with ResNet-18. Meant for a GPU.
preset: cifar10
compare:
  methods: [fedsap, fedproto]
  rule: prototype
  vary: {data.ways: [3, 4, 5]}
