"""Every private name of torch that the package uses. None has a public twin."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

P = ParamSpec("P")
T = TypeVar("T")


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """Keep ``torch.compile`` out of a function that a compiled step may call.

    ``torch.compiler.disable`` would import the compiler, which takes seconds, for every user.
    """
    disabled: Callable[P, T] = _disable_dynamo(function)

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return run


def sync_buffers(model: DistributedDataParallel) -> None:
    """Broadcast rank 0's buffers now, if the wrapper's next forward pass would."""
    if model.will_sync_module_buffers():
        model._sync_buffers()
