# A small model, for a CPU. Give the data's place on the command line: data.root=FOLDER
train:
  steps: 11000
  mine_every: 1000
  validate_every: 2200
  keep: last
