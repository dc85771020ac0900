"""Composable gradient transformations for PyTorch. This file is the whole public API."""

from gradrail import optim, toolkit
from gradrail._combinators.accumulate import accumulate
from gradrail._combinators.freeze import freeze
from gradrail._combinators.lazy import lazy
from gradrail._combinators.low_precision import low_precision
from gradrail._combinators.partition import masked, partition
from gradrail._loops.unroll import unroll
from gradrail._rule.leaves import Leaves
from gradrail._rule.report import backend_report
from gradrail._rule.rule import Rule
from gradrail._rule.transformation import GradientTransformation, apply_updates, chain, factory
from gradrail._schedules.factories import (
    constant_schedule,
    cosine_decay_schedule,
    cosine_onecycle_schedule,
    exponential_decay,
    join_schedules,
    linear_schedule,
    piecewise_constant_schedule,
    polynomial_schedule,
    warmup_cosine_schedule,
    warmup_stable_decay_schedule,
)
from gradrail._state.averages import eval_params
from gradrail._state.checkpoint import load_state_dict, state_dict
from gradrail._state.culprits import culprits
from gradrail._state.metrics import metrics
from gradrail._tensors.inspection import global_norm, nonfinite_leaves
from gradrail._torch.attach import attach
from gradrail._torch.dropins import clip_grad_norm_, clip_grad_value_
from gradrail._torch.optimizer import Optimizer
from gradrail._transforms.adadelta import adadelta
from gradrail._transforms.adafactor import adafactor
from gradrail._transforms.adagrad import adagrad
from gradrail._transforms.adamax import adamax
from gradrail._transforms.adaptive import clip_by_leaf_ema, clip_by_quantile, clip_by_zscore
from gradrail._transforms.ademamix import ademamix
from gradrail._transforms.adopt import adopt
from gradrail._transforms.aliases import adam, adamw, lion, muon, rmsprop, sgd
from gradrail._transforms.averaging import average_params
from gradrail._transforms.cautious import cautious
from gradrail._transforms.entrywise import clip_by_value, zero_nonfinite
from gradrail._transforms.global_norm import clip_by_global_norm, clip_grad_norm
from gradrail._transforms.guards import skip_nonfinite, skip_outliers
from gradrail._transforms.lamb import lamb
from gradrail._transforms.lars import lars
from gradrail._transforms.leafwise import clip_by_leaf_norm, clip_by_leaf_rms, clip_by_param_norm
from gradrail._transforms.lookahead import lookahead
from gradrail._transforms.moments import ema, scale_by_adam, scale_by_lion, scale_by_rms, trace
from gradrail._transforms.monitor import monitor
from gradrail._transforms.muon import scale_by_muon
from gradrail._transforms.nadam import nadam
from gradrail._transforms.normuon import normuon
from gradrail._transforms.per_example import clip_per_example
from gradrail._transforms.plain import add_noise, identity, set_to_zero
from gradrail._transforms.prodigy import prodigy
from gradrail._transforms.radam import radam
from gradrail._transforms.scaling import (
    add_decayed_weights,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
)
from gradrail._transforms.schedule_free import schedule_free_adamw
from gradrail._transforms.soap import soap
from gradrail._transforms.trust_ratio import scale_by_trust_ratio

__version__ = "0.2.0"

__all__ = [
    "GradientTransformation",
    "Leaves",
    "Optimizer",
    "Rule",
    "accumulate",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "add_decayed_weights",
    "add_noise",
    "ademamix",
    "adopt",
    "apply_updates",
    "attach",
    "average_params",
    "backend_report",
    "cautious",
    "chain",
    "clip_by_global_norm",
    "clip_by_leaf_ema",
    "clip_by_leaf_norm",
    "clip_by_leaf_rms",
    "clip_by_param_norm",
    "clip_by_quantile",
    "clip_by_value",
    "clip_by_zscore",
    "clip_grad_norm",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_per_example",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "culprits",
    "ema",
    "eval_params",
    "exponential_decay",
    "factory",
    "freeze",
    "global_norm",
    "identity",
    "join_schedules",
    "lamb",
    "lars",
    "lazy",
    "linear_schedule",
    "lion",
    "load_state_dict",
    "lookahead",
    "low_precision",
    "masked",
    "metrics",
    "monitor",
    "muon",
    "nadam",
    "nonfinite_leaves",
    "normuon",
    "optim",
    "partition",
    "piecewise_constant_schedule",
    "polynomial_schedule",
    "prodigy",
    "radam",
    "rmsprop",
    "scale",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_muon",
    "scale_by_rms",
    "scale_by_schedule",
    "scale_by_trust_ratio",
    "schedule_free_adamw",
    "set_to_zero",
    "sgd",
    "skip_nonfinite",
    "skip_outliers",
    "soap",
    "state_dict",
    "toolkit",
    "trace",
    "unroll",
    "warmup_cosine_schedule",
    "warmup_stable_decay_schedule",
    "zero_nonfinite",
]
