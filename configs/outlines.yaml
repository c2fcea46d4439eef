# The bundled detector's last stage, which `make model` runs: only the heads that outline and describe learn.
base: bundled.yaml
seed: 5
augment:
  generate: 0.25
  thick_slices: 0.3
train:
  freeze: [backbone, screening, roi_head]
  steps: 6000
  batch_size: 20
  nodule_share: 1
  negative_rois: 0
  mask_rois: 20
  twins: 4
  learning_rate: 0.0008
  roi_start: 1
  mine_every: 0
