# A tiny network on generated phantoms: checks in seconds that training runs. The model is of no use.
data:
  format: phantoms
  phantoms: 4
  folds: 2
model:
  widths: [8, 16]
  depths: [1, 1]
  roi_size: 8
  roi_widths: [8, 16, 16]
  mask_size: 8
  mask_width: 8
inference:
  max_candidates: 12
  proposal_threshold: 0.01
  views: 2
train:
  steps: 60
  batch_size: 8
  patch_size: 24
  negative_rois: 6
  mask_rois: 4
  learning_rate: 0.01
  amp: off
  mine_every: 30
  validate_every: 30
  checkpoint_every: 10
  log_every: 10
  workers: 0
