# Three, four and five classes a client on CIFAR-100, with ResNet-18. Meant for a GPU.
preset: cifar100
compare:
  methods: [fedsap, fedproto]
  rule: prototype
  vary: {data.ways: [3, 4, 5]}
