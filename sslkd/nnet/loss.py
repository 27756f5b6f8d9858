"""The documented import path of the base class for custom losses."""

from sslkd.training.criteria.frame import Loss
from sslkd.training.data.targets import Targets

__all__ = ["Loss", "Targets"]
