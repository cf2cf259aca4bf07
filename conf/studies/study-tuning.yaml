# Can FedSAP beat FedProto? Eight trials each, judged on validation images. The last three use
# options beyond both papers, and are open to both methods.
preset: cifar10-small
compare:
  methods: [fedsap, fedproto]
  rule: prototype
  trials:
    - {method.alignment: 1}
    - {method.alignment: 10}
    - {fedsap.separation: 0.03, fedproto.alignment: 0.1}
    - {fedsap.separation: 0.3, fedsap.scale: 8, fedproto.alignment: 0.3}
    - {fedsap.ramp: sigmoid, method.alignment: 3}
    - {method.sphere: true}
    - {model.common-start: true}
    - {method.sphere: true, model.common-start: true}
