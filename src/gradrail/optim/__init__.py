"""Optimizers as classes, with a fused guard and clip. See [Switching](switching.md)."""

from gradrail.optim._adadelta import Adadelta
from gradrail.optim._adafactor import Adafactor
from gradrail.optim._adagrad import Adagrad
from gradrail.optim._adam import Adam, AdamW
from gradrail.optim._adamax import Adamax
from gradrail.optim._ademamix import AdEMAMix
from gradrail.optim._adopt import ADOPT
from gradrail.optim._lamb import LAMB
from gradrail.optim._lars import LARS
from gradrail.optim._lion import Lion
from gradrail.optim._muon import Muon
from gradrail.optim._nadam import NAdam
from gradrail.optim._normuon import NorMuon
from gradrail.optim._prodigy import Prodigy
from gradrail.optim._radam import RAdam
from gradrail.optim._rmsprop import RMSprop
from gradrail.optim._schedule_free import ScheduleFreeAdamW
from gradrail.optim._sgd import SGD
from gradrail.optim._soap import SOAP
from gradrail.optim._sparse_adam import SparseAdam

__all__ = [
    "ADOPT",
    "LAMB",
    "LARS",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "Muon",
    "NAdam",
    "NorMuon",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "ScheduleFreeAdamW",
    "SparseAdam",
]
