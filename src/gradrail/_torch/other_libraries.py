"""The keys of a group that other libraries' optimizers obey, and ours of the same name do not.

They are those of timm, pytorch_optimizer, torch_optimizer, Transformers, Lightning Bolts, apex,
DeepSpeed, bitsandbytes, prodigyopt and schedulefree.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple


class Unheeded(NamedTuple):
    """One such key.

    Attributes:
        harmless: The values that ask for what ours does anyway.
        remedy: What to write in its place.
    """

    harmless: tuple[Any, ...]
    remedy: str


def _only(*harmless: Any) -> Unheeded:
    return Unheeded(harmless, "remove it")


def _called(argument: str, *harmless: Any) -> Unheeded:
    return Unheeded(harmless, f"use {argument}")


_OFF, _ON = _only(False), _only(True)
_CAUTIOUS = _called("gradrail.cautious in an Optimizer", False)
_AS_ADAM = _called("trust_ratio=False in a group of the class", False)

_ANY = {
    "caution": _CAUTIOUS,
    "cautious": _CAUTIOUS,
    "corrected_weight_decay": _OFF,
    "fixed_decay": _OFF,
    "maximize": Unheeded((False,), "negate the loss"),
}
_ADAMS = _ANY | {
    "adam_debias": _OFF,
    "adanorm": _OFF,
    "ams_bound": _OFF,
    "amsgrad": _OFF,
    "bias_correction": _ON,
    "correct_bias": _ON,
    "stable_adamw": _OFF,
}
_ADAM = _ADAMS | {
    "adam_w_mode": _called("decoupled_weight_decay"),
    "ams_bound": _called("amsgrad", False),
    "weight_decouple": _called("decoupled_weight_decay"),
}

# By the name of our factory.
KEYS: dict[str, dict[str, Unheeded]] = {
    **dict.fromkeys(["adadelta", "adagrad", "rmsprop", "sgd"], _ANY | {"weight_decouple": _OFF}),
    "adamax": _ADAMS | {"weight_decouple": _OFF},
    "lion": _ANY | {"weight_decouple": _ON},
    **dict.fromkeys(["adam", "nadam", "radam"], _ADAM),
    "adamw": _ADAM | {"adam_w_mode": _ON, "weight_decouple": _ON},
    "ademamix": _ADAMS
    | {
        "t_alpha_beta3": _called("schedules for alpha and betas in gradrail.ademamix", None),
        "weight_decouple": _ON,
    },
    "adopt": _ADAMS
    | {
        "clip_exp": _called("use_clipping, or clip_value_fn of gradrail.adopt", 0.25),
        "clip_lambda": _called("use_clipping, or clip_value_fn of gradrail.adopt"),
        "decouple": _ON,
        "decoupled": _ON,
        "weight_decouple": _ON,
    },
    "lamb": _ADAMS
    | {
        "adam": _AS_ADAM,
        "adam_w_mode": _ON,
        "always_adapt": _AS_ADAM._replace(harmless=(True,)),
        "clamp_value": _only(math.inf),
        "debias": _ON,
        "decoupled_decay": _OFF,
        "grad_averaging": _ON,
        "max_coeff": _only(math.inf),
        "max_unorm": _only(0),
        "min_coeff": _only(0),
        "pre_norm": _called("max_grad_norm", False),
        "rectify": _OFF,
        "trust_clip": _OFF,
        "trust_ratio": Unheeded((True,), "give the group gradrail.adamw as its 'optimizer'"),
        "use_nvlamb": _AS_ADAM._replace(harmless=(True,)),
        "weight_decouple": _ON,
    },
    "lars": _ANY
    | {
        "always_adapt": _called("trust_ratio=False in a group of the class", True),
        "dampening": _only(0),
        "max_unorm": _only(0),
        "trust_clip": _OFF,
        "trust_coeff": _called("trust_coefficient"),
        "trust_ratio": _called("trust_ratio_mask", True),
    },
    "prodigy": _ANY
    | {
        "bias_correction": _ON,
        "d0": _called("estim_lr0"),
        "d_coef": _called("estim_lr_coef"),
        "d_max": _called("estim_lr0"),
        "decouple": _ON,
        "fsdp_in_use": _called("process_group", False),
        "growth_rate": _only(math.inf),
        "slice_p": _called("moments= to save memory", 1),
        "use_bias_correction": _ON,
        "weight_decouple": _ON,
    },
    "adafactor": _ANY
    | {
        "ams_bound": _OFF,
        "betas": _only(None),
        "eps1": _called("eps[0]"),
        "eps2": _called("eps"),
        "eps_scale": _called("eps[1]"),
        "min_dim_size_to_factor": _only(0, 1),
        "weight_decouple": _ON,
    },
    "muon": _ANY
    | {
        "adamw_betas": _called("a group with use_muon=False and its own betas"),
        "adamw_eps": _called("a group with use_muon=False and its own eps"),
        "adamw_lr": _called("a group with use_muon=False and its own lr", None),
        "adamw_wd": _called("a group with use_muon=False and its own weight_decay"),
        "algo": _only("muon"),
        "conv_mode": _called("batch_dims", "flatten"),
        "fallback_lr_scale": _called("a group with use_muon=False and its own lr", 1),
        "normalize_spatial": _ON,
        "ns_coeffs": _called("ns_coefficients", "original"),
        "qk_clip": _OFF,
        "safety_factor": _only(1),
        "scale_eps": _OFF,
        "use_adjusted_lr": _called("adjust_lr_fn"),
        "use_fallback": _called("use_muon=False", False),
        "use_muon": Unheeded((True,), "give the group gradrail.adamw as its 'optimizer'"),
        "weight_decouple": _ON,
    },
    "schedule_free_adamw": _ADAMS | {"decoupling_c": _only(0), "r": _only(0)},
}
KEYS["soap"] = _ANY | {
    "correct_bias": _ON,
    "max_precondition_dim": _called("max_precond_dim"),
    "merge_dims": _OFF,
    "normalize_gradient": _OFF,
    "normalize_grads": _OFF,
    "precondition_1d": _OFF,
    "shampoo_beta": _called("betas[1]", None, -1),
}
KEYS["normuon"] = KEYS["muon"] | {"muon_beta2": _called("beta2")}
# The keywords of our classes, which would do nothing in a group of an `Optimizer`.
OF_OUR_CLASSES = {
    "max_grad_norm": _called("clip_by_global_norm in tx", None),
    "moments": _called("low_precision in the group's 'optimizer'"),
    "skip_nonfinite": _called("skip_nonfinite in tx", False),
    "weights": _called("low_precision in the group's 'optimizer'", None),
}
