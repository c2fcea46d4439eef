# The bundled detector's training, which `make model` runs; see docs/model.md.
base: starter.yaml
credit: >-
  Trained on LIDC-IDRI (Armato et al., The Cancer Imaging Archive, doi:10.7937/K9/TCIA.2015.LO9QL9SX, CC BY 3.0)
  with the nodule list and lung masks of LUNA16 (Setio et al., Medical Image Analysis 2017), and on scans of these
  collections of The Cancer Imaging Archive: QIN LUNG CT with QIN-LungCT-Seg, LungCT-Diagnosis, 4D-Lung, LCTSC and
  ACRIN-FLT-Breast (CC BY 3.0), and Lung-PET-CT-Dx and NLST (CC BY 4.0).
seed: 4
model:
  roi_widths: [32, 64, 128]
  roi_depths: [1, 2]
  largest_box: 16
inference:
  proposal_threshold: 0.25
augment:
  generate: 0.3
  thick_slices: 0.4
train:
  steps: 36000
  batch_size: 28
  nodule_share: 0.5
  mask_rois: 12
  twins: 4
  learning_rate: 0.0016
  mine_every: 1500
  mine_cases: 420
  validate_every: 6000
  false_positives: 2
