# The smoke run, with a backbone from a JSON graph.
base: smoke.yaml
model:
  backbone: graph_backbone.json
