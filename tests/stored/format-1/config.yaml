method: fedsap
rounds: 3
seed: 0
clients: 2
participation: 1.0
eval-every: 1
alone: false
engine: inline
device: cpu
workers: null
threads: 1
deadline: null
quorum: null
wait: 300.0
data:
  source: digits
  partition: n-way
  ways: 3
  shots: 4
  spread: 0
  alpha: 0.1
  classes: []
  aliases: {}
  match-case: false
  layout: auto
  white-level: null
  share-minimum: 3
  image-size: null
  mean: 0.5
  std: 0.5
  common-per-class: 2
  resident-gb: 2.0
model:
  name:
  - cnn-bn
  weights: null
  frozen: null
  features: 8
  adapter: 64
  common-start: false
train:
  lr: 0.01
  momentum: 0.5
  weight-decay: 0.0
  batch-size: 8
  epochs: 1
  drop-last: false
  augment: none
fedsap:
  alignment: 1.0
  bank: mean
  trim: 0.2
  ramp: linear
  start: 1
  end: 3
  separation: 0.1
  scale: 32.0
