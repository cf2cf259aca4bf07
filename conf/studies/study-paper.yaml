# FedSAP, FedProto and training alone, in the papers' setting. Run with: fedsap compare study-paper
preset: cifar10
compare:
  methods: [fedsap, fedproto]
  rule: prototype
