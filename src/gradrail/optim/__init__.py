"""torch.optim's classes, with a fused guard and clip. See [Switching](switching.md)."""

from gradrail.optim._adam import Adam, AdamW
from gradrail.optim._muon import Muon
from gradrail.optim._rmsprop import RMSprop
from gradrail.optim._sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Muon", "RMSprop"]
