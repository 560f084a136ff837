trainer:
  batch_size: 4
  accumulate: 1
  valid_batch_size: null
  valid_subset: null
  num_workers: 0
  shuffle: true
  sample_weights: null
  lengths: null
  drop_last: false
  input_keys: null
  target_key: target
  exclude: null
  outage_minutes: 10.0
  seed: 0
  clip_norm: null
  clip_value: null
  ema: 0.5
  guard.enabled: true
  guard.on_bad: drop
  guard.on_spike: record
  guard.on_divergence: record
  guard.quarantine_after: 2
  guard.max_dropped: 0.1
  guard.max_rollbacks: 3
  guard.lr_factor: 0.3
  guard.max_stored_mb: 200.0
  device: cpu
  threads: 1
  precision: fp32
  deterministic: false
  benchmark: false
  compile: false
  sample_rate: 8000
  previews: 1
  progress: true
  validate_every: 1 epochs
  test_every: never
  preview_every: validation
  log_every: 1 steps
  layers_every: 200 steps
  checkpoint_every: 500 steps, 2 minutes
  monitor: valid/loss
  mode: min
  keep_best: 1
  keep_last: 1
  ranks: 1
  loader_batch_size: null
  frozen_parameters: 0
  scheduler_every:
  - 1 steps
  plugins: []
  optimizer.lr: 0.02
  optimizer.betas:
  - 0.9
  - 0.999
  optimizer.eps: 1.0e-08
  optimizer.weight_decay: 0
  optimizer.amsgrad: false
  optimizer.maximize: false
  optimizer.foreach: null
  optimizer.capturable: false
  optimizer.differentiable: false
  optimizer.fused: null
  optimizer.decoupled_weight_decay: false
  scheduler.steps: 15
  scheduler.warmup: 2
  scheduler.final: 0.0
  goal:
    steps: 6
    epochs: null
    minutes: null
    patience: null
    min_delta: 0.0
    targets: []
config: {}
