"""Semi-supervised acoustic models by knowledge distillation, in Kaldi-style stages."""

__version__ = "0.2.0"
