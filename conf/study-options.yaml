# Options beyond the papers, open to both methods alike: eight trials each on validation images.
preset: cifar10-small
compare:
  methods: [fedsap, fedproto]
  rule: prototype
  tune:
    method.sphere: [false, true]
    method.alignment: [1, 3]
    model.common-start: [false, true]
