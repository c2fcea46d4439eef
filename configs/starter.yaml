# The bundled model's recipe. Give the data's place on the command line: data.root=FOLDER
credit: >-
  Trained on LIDC-IDRI (Armato et al., The Cancer Imaging Archive, doi:10.7937/K9/TCIA.2015.LO9QL9SX, CC BY 3.0)
  with the nodule list of LUNA16 (Setio et al., Medical Image Analysis 2017).
train:
  steps: 11000
  mine_every: 1000
  validate_every: 2200
  keep: last
