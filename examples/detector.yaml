# python cli.py fit --config detector.yaml --data.root your_dataset
seed_everything: 0
data:
  class_path: leafspot.VOCDataModule
  init_args:
    root: tea/
    batch_size: 4
model:
  class_path: leafspot.ImprovedFasterRCNN
  init_args:
    head:
      class_path: leafspot.CenterLossHead
      init_args:
        weight: 0.02
trainer:
  max_epochs: 30
  callbacks:
    - class_path: leafspot.training.BestWeights
    - class_path: leafspot.training.LastWeights
