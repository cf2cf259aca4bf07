# Does the curriculum protect against strong alignment? Run with: fedsap compare study-maturity
preset: cifar10-small
compare:
  methods: [fedsap, fedproto]
  rule: prototype
  vary: {method.alignment: [1, 10, 50]}
