"""The model family contract, and one package per family. `card`, `pooling` and `variants` do not import torch."""
