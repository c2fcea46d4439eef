# One round of the bundled model's recipe; docs/model.md gives the commands.
base: starter.yaml
credit: >-
  Trained on LIDC-IDRI (Armato et al., The Cancer Imaging Archive, doi:10.7937/K9/TCIA.2015.LO9QL9SX, CC BY 3.0)
  with the nodule list and lung masks of LUNA16 (Setio et al., Medical Image Analysis 2017), and on scans of these
  collections of The Cancer Imaging Archive: QIN LUNG CT with QIN-LungCT-Seg, LungCT-Diagnosis, 4D-Lung, LCTSC and
  ACRIN-FLT-Breast (CC BY 3.0), and Lung-PET-CT-Dx and NLST (CC BY 4.0).
seed: 2
train:
  steps: 7500
  learning_rate: 0.0012
  mine_every: 1250
  mine_cases: 200
  validate_every: 7500
  false_positives: 2
inference:
  window: 32
