# All of LIDC-IDRI on one GPU, from `nodulenet download lidc -o FOLDER`: data.root=FOLDER
# It is the bundled model's design with a wider backbone and more context. docs/runs.md estimates what it needs.
credit: >-
  Trained on LIDC-IDRI (Armato et al., The Cancer Imaging Archive, doi:10.7937/K9/TCIA.2015.LO9QL9SX, CC BY 3.0).
model:
  widths: [32, 64, 96]
  depths: [2, 3, 2]
  roi_widths: [48, 96, 128]
  roi_depths: [1, 2]
  largest_box: 16
augment:
  generate: 0.2
  thick_slices: 0.4
train:
  steps: 100000
  batch_size: 48
  patch_size: 48
  negative_rois: 48
  mask_rois: 24
  twins: 8
  learning_rate: 0.0016
  mine_every: 4000
  mine_cases: 200
  validate_every: 20000
  checkpoint_every: 1000
  false_positives: 2
  workers: 12
