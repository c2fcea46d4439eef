# The bundled detector's second stage, which `make model` runs; see docs/model.md.
base: starter.yaml
credit: >-
  Trained on LIDC-IDRI (Armato et al., The Cancer Imaging Archive, doi:10.7937/K9/TCIA.2015.LO9QL9SX, CC BY 3.0)
  with the nodule list and lung masks of LUNA16 (Setio et al., Medical Image Analysis 2017), and on scans of these
  collections of The Cancer Imaging Archive: QIN LUNG CT with QIN-LungCT-Seg, LungCT-Diagnosis, 4D-Lung, LCTSC and
  ACRIN-FLT-Breast (CC BY 3.0), and Lung-PET-CT-Dx and NLST (CC BY 4.0).
seed: 4
augment:
  generate: 0.38
  thick_slices: 0.4
train:
  steps: 25000
  batch_size: 28
  nodule_share: 0.45
  mask_rois: 12
  twins: 5
  learning_rate: 0.0012
  ema_decay: 0.998
  roi_start: 0
  mask_start: 0
  mine_every: 900
  mine_cases: 120
  validate_every: 25000
  checkpoint_every: 100
  false_positives: 2
inference:
  window: 32
