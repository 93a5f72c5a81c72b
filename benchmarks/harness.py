"""Timing rivals in turns, so that a busy or throttled machine slows them all alike."""

import logging
import statistics
import time
import warnings
from collections import defaultdict
from contextlib import contextmanager

import torch

SHAPES = [(64, 224, 224), (4096, 784), (100_000, 32), (8, 1_048_576), (64, 3, 224, 224), (64, 224, 224, 3)]
RACES = defaultdict(list)  # for each work and rival, our time and the ratio in each run


def quieten():
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


@contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def race(work, ours, rivals, device, rounds=5, warm=True):
    """Print median times, each rival's as a multiple of ours. With ``warm``, a first round is made and dropped."""
    rounds, warm = (1, False) if device.type == "strict" else (rounds, warm)  # the stand-in's times mean nothing
    calls = {"explainmetrics": ours, **rivals}
    times = {name: [] for name in calls}
    for _ in range(warm + rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            if device.type == "cuda":
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    own, *others = (statistics.median(seconds[warm:]) for seconds in times.values())
    print(f"{work}: {_show(own)}")
    for name, seconds in zip(rivals, others, strict=True):
        print(f"    {name:34}{_show(seconds):>10}{seconds / own:9.2f}x ours", flush=True)
        RACES[work, name].append((own, seconds / own))


def print_ranges():
    """As a table for the manual: our median time over all runs, and the range of each ratio."""
    print("\n| Work | Ours | Rival | Ratio |\n|---|---|---|---|")
    for (work, rival), runs in RACES.items():
        seconds, ratios = zip(*runs, strict=True)
        ends = dict.fromkeys(f"{ratio:.2f}" for ratio in (min(ratios), max(ratios)))
        print(f"| {work} | {_show(statistics.median(seconds))} | {rival} | {' to '.join(ends)} |")


def _show(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def agree(ours, theirs, tolerance=1e-4):
    ours, theirs = (torch.as_tensor(x).double().cpu().flatten() for x in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def label(shape):
    return " x ".join(f"{size:,}" for size in shape)


def resnet(device, pretrained=False):
    """ResNet-18 as a plain module, whose layer "3" is the third stage. Its weights do not change its speed."""
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic", "num_labels": 1000}
    if pretrained:
        full = ResNetForImageClassification.from_pretrained("microsoft/resnet-18")
    else:
        full = ResNetForImageClassification(ResNetConfig(**sizes))
    parts = [full.resnet.embedder, *full.resnet.encoder.stages, full.resnet.pooler, full.classifier]
    return torch.nn.Sequential(*parts).eval().to(device)


def trainer_on(device, callbacks):
    from tests.support.trainers import trainer

    if device.type != "strict":
        return trainer(callbacks, accelerator=device.type)
    from integration.devices.stand_in.hosts import trainer_options

    return trainer(callbacks, **trainer_options())
