version: 1
seed: 0
device: cpu
credit: ''
data:
  format: auto
  root: /tmp/fixture/data
  annotations: null
  excluded: null
  cases: null
  datalist: null
  box_frame: lps
  min_readers: 3
  fold: null
  folds: 3
  phantoms: 6
  cache: null
model:
  spacing_mm: 1.0
  window_hu:
  - -1000.0
  - 600.0
  backbone: unet
  widths:
  - 16
  - 32
  - 64
  depths:
  - 2
  - 2
  - 1
  decoder_depth: 1
  roi_size: 12
  roi_widths:
  - 32
  - 64
  - 96
  mask_size: 16
  mask_width: 16
  dropout: 0.2
  layer_norm: fused
  recompute_segment: 0
inference:
  max_candidates: 5
  screening_floor: 0.15
  screening_weight: 0.3
  nms_iou: 0.1
  views: 4
  mass_zoom: 3.0
  tile:
  - 192
  - 320
  - 384
augment:
  shift: 0.1875
  rotate: 0.65
  tumble: 0.3
  scale:
  - 0.8
  - 1.25
  flip: true
  noise_hu: 70.0
  blur: 0.35
  thick_slices: 0.2
  intensity_hu: 40.0
  paste: 0.12
train:
  steps: 2
  epochs: null
  batch_size: 2
  accumulate: 1
  patch_size: 32
  nodule_share: 0.45
  mined_share: 0.75
  negative_rois: 20
  mask_rois: 8
  optimizer: adamw
  learning_rate: 0.002
  warmup: 0.03
  weight_decay: 0.05
  clip_norm: 5.0
  average_decay: 0.999
  roi_start: 0.02
  mask_start: 0.04
  amp: auto
  init_from: bundled
  mine_every: 1000
  mine_cases: 400
  validate_every: 1000
  keep: best
  checkpoint_every: 250
  log_every: 50
  max_bad_steps: 20
  workers: 1
  tap: []
  tap_rank: 0
