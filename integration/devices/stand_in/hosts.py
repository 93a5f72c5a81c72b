"""The stand-in device under torch.distributed and Lightning."""

import sys

import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, ddp
from torch.utils._pytree import tree_leaves, tree_map

from integration.devices.stand_in.device import DEVICE, RULES, Strict


def nccl_rules():
    """Have the tensor collectives refuse what NCCL refuses."""

    def guarded(collective):
        def run(*args, **kwargs):
            for x in tree_leaves((args, kwargs)):
                if isinstance(x, torch.Tensor) and not isinstance(x, Strict):
                    raise RuntimeError("No backend type associated with device type cpu")
                if isinstance(x, Strict) and (x.dtype == torch.int16 or not x.is_contiguous()):
                    raise RuntimeError("NCCL takes only contiguous tensors, and no int16")
            args, kwargs = tree_map(lambda x: getattr(x, "_host", x), (args, kwargs))
            with torch.inference_mode(False):
                return collective(*args, **kwargs)

        return run

    for name in ("all_gather", "all_reduce", "broadcast"):
        setattr(dist, name, guarded(getattr(dist, name)))

    def gather_objects(*args, _plain=dist.all_gather_object, **kwargs):
        """A plain script leaves the current device at 0, and NCCL sends objects from there."""
        if sys._getframe(1).f_globals["__name__"].startswith("explainmetrics") and RULES.current != RULES.own:
            raise RuntimeError("Duplicate GPU detected")
        return _plain(*args, **kwargs)

    dist.all_gather_object = gather_objects
    dist.barrier = lambda group=None, **_: dist.distributed_c10d.all_reduce(torch.zeros(1), group=group)


def trainer_options(precision="32-true", devices=1):
    """Keywords that put a ``lightning.Trainer`` on this device. Several devices can validate and test, not fit."""

    class Accelerator(CPUAccelerator):
        def setup_device(self, device):
            pass

        @staticmethod
        def get_parallel_devices(devices):
            return [DEVICE] * devices

    class Ranks(DDPStrategy):
        def setup_distributed(self):
            self.set_world_ranks()
            ddp._init_dist_connection(self.cluster_environment, "gloo")

    ddp._sync_module_states = lambda module: None  # every rank must build the same weights
    strategy = SingleDeviceStrategy(DEVICE) if devices == 1 else Ranks()
    how = {"plugins": [MixedPrecision(precision, "strict")]} if "mixed" in precision else {"precision": precision}
    return {"accelerator": Accelerator(), "strategy": strategy, "devices": devices, **how}
