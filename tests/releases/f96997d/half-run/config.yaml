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
  phantoms: 4
  cache: null
model:
  spacing_mm: 1.0
  window_hu:
  - -1000.0
  - 600.0
  backbone: unet
  widths:
  - 8
  - 16
  depths:
  - 1
  - 1
  decoder_depth: 1
  roi_size: 8
  roi_widths:
  - 8
  - 16
  - 16
  mask_size: 8
  mask_width: 8
  dropout: 0.2
  layer_norm: fused
  recompute_segment: 0
inference:
  max_candidates: 12
  screening_floor: 0.01
  screening_weight: 0.3
  nms_iou: 0.1
  views: 2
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
  steps: 60
  epochs: null
  batch_size: 8
  accumulate: 1
  patch_size: 24
  nodule_share: 0.45
  mined_share: 0.75
  negative_rois: 6
  mask_rois: 4
  optimizer: adamw
  learning_rate: 0.01
  warmup: 0.03
  weight_decay: 0.05
  clip_norm: 5.0
  average_decay: 0.999
  roi_start: 0.02
  mask_start: 0.04
  amp: 'off'
  init_from: null
  mine_every: 30
  mine_cases: 400
  validate_every: 30
  keep: best
  checkpoint_every: 10
  log_every: 10
  max_bad_steps: 20
  workers: 0
  tap: []
  tap_rank: 0
