# Three, four and five classes a client on FEMNIST, under FedProto's protocol.
preset: femnist
compare:
  methods: [fedsap, fedproto]
  rule: prototype
  vary: {data.ways: [3, 4, 5]}
