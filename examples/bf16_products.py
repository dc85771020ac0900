"""What the bf16 examples share: matrix products that are fast on any CPU."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class ProductsInFloat32(TorchDispatchMode):
    """Takes each bf16 matrix product in float32 and rounds the result, as a GPU does.

    On a CPU without bf16 instructions, torch's own bf16 products would take hours.
    """

    PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in self.PRODUCTS and args[0].dtype == torch.bfloat16:
            return func(*[x.float() for x in args], **kwargs).bfloat16()
        return func(*args, **kwargs)
