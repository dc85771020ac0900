"""Finds out what a function of `map_whole` returns, before there is any step to call it for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradrail._base.torch_internals import StandIn, undisturbed
from gradrail._program.program import UnfitError
from gradrail._tensors.operations import Operations
from gradrail._tensors.value import Form
from gradrail._tensors.wholes import Job, Mapper
from gradrail._tracing.closures import reaches
from gradrail._tracing.inputs import LeafValues


def require_traceable(job: Job) -> None:
    if job.may_raise and job.due_in is None:
        raise UnfitError("it uses map_whole without may_raise=False")
    if reaches(job.function, (StandIn, Operations, LeafValues)):
        raise UnfitError("its function for map_whole closes over a value that it could be given")


def results_for(job: Job, forms: Sequence[Form]) -> tuple[list[tuple[int, ...]], bool]:
    """The shapes of the results for one leaf, and whether they are a tuple."""
    mapper = Mapper(job, str)
    try:
        with undisturbed(), torch.no_grad():
            results = mapper.results({0: list(map(_example, forms))})[0]
    except Exception as error:  # if it is at fault, it will raise again on the real tensors
        raise UnfitError(f"its function for map_whole fails on examples: {error!r}") from None
    return [tuple(result.shape) for result in results], mapper.are_several


def _example(form: Form) -> Tensor:
    """If it is square, it is positive definite, and so suits any decomposition."""
    options: dict[str, Any] = {"dtype": form.dtype, "device": form.device}
    ones = torch.ones(form.shape, **options)
    return ones + torch.eye(*form.shape[-2:], **options) if len(form.shape) > 1 else ones
