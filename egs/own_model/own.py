"""An example of a custom model and a custom loss, which own.yaml selects."""

from torch import nn

from sslkd.nnet.loss import Loss


class Gru(nn.Module):
    """A unidirectional GRU, from [time, batch, dimension] to [time, batch, width]."""

    def __init__(self, settings, dimension):
        super().__init__()
        self.width = settings.hidden
        self.gru = nn.GRU(dimension, settings.hidden, settings.layers)

    def forward(self, values, lengths, masks):
        return self.gru(values)[0]


class FocalLoss(Loss):
    """Scales each frame's loss by 1 - exp(-loss), which down-weights frames that have a low loss."""

    def __call__(self, logits, targets):
        losses = super().__call__(logits, targets)
        return losses * (1 - (-losses.detach()).exp())
