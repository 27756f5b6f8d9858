# PYTHONPATH=egs/own_model sslkd run --data data --exp exp --config egs/own_model/own.yaml
student:
  model: own:Gru
  loss: own:FocalLoss
