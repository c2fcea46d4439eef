# The paper's size and schedule, for GPUs, on LUNA16 as downloaded: data.root=FOLDER
# The batch is 16 on one GPU; with N GPUs under torchrun, set train.batch_size to 16 / N.
model:
  widths: [32, 64, 64, 64]
  depths: [4, 6, 6, 6]
  decoder_depth: 6
  roi_widths: [64, 128, 192]
  mask_size: 32
  mask_width: 32
inference:
  max_candidates: 300
  tile: [384, 384, 384]
  tile_margin: 64  # Half a patch: training never shows more context, though the network could see further.
augment:
  shift: 0.35
  paste: 0
  generate: 0
train:
  epochs: 200
  batch_size: 16
  patch_size: 128
  nodule_share: 0.7
  negative_rois: 64
  mask_rois: 16
  optimizer: sgd
  learning_rate: 0.01
  weight_decay: 0.0001
  roi_start: 0.325
  mask_start: 0.4
  mine_every: 2000
  validate_every: 2000
  workers: 8
