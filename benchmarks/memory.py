"""Peak memory and how time grows. Each job gets a new process, so that freed memory cannot hide a peak."""

import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
from torch import nn

import explainmetrics as em
from benchmarks.callbacks import Idle
from benchmarks.harness import quieten
from explainmetrics.callbacks import SparsenessCallback, TCAVCallback
from tests.support.trainers import trainer


def one_update(shape, device):
    x, metric = torch.randn(shape, device=device), em.Sparseness().to(device)
    metric.update(x[:2, ..., :99])
    return f"Sparseness.update on {x.nbytes / 2**20:.0f} MiB of shape {shape}", lambda: metric.update(x)


def validation(samples, device):
    net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 32 * 32, 2))
    concept, negatives = torch.randn(2, 50, 3, 32, 32)
    ours = [SparsenessCallback(), TCAVCallback("net.1", {"a": concept}, negatives, targets=[0, 1])]

    def run(samples):
        data = ((torch.randn(50, 3, 32, 32), torch.arange(50) % 2) for _ in range(samples // 50))
        trainer(ours, accelerator=device.type).validate(Idle(net), data, verbose=False)

    run(50)
    return f"Both callbacks over {samples:,} samples", lambda: run(samples)


def wide_study(runs, device):
    def run(width, runs):
        net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1)).to(device)
        *concepts, negatives, data = torch.randn(12, 30, 4)
        em.run_tcav(
            net, "1", dict(enumerate(concepts)), negatives, data[:8], num_runs=runs, batch_size=8, progress=False
        )

    run(100, 1)
    held = 330 * 800_000 * 4 / 2**20
    return f"10 concepts x 800,000 features ({held:.0f} MiB of activations), {runs} runs", lambda: run(800_000, runs)


def large_study(size, device):
    """The model is tiny, so that nearly all of the time and memory are the study's own."""
    classes, concepts, examples = size
    net = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, classes)).to(device)
    sets = {name: torch.randn(examples, 64) + 0.3 * torch.randn(64) for name in range(concepts)}
    negatives, data = torch.randn(examples, 64), (torch.randn(5 * classes, 64), torch.arange(5 * classes) % classes)
    options = {"targets": range(classes), "batch_size": 250, "progress": False}
    name = f"{classes:,} classes x {concepts} concepts x {examples:,} examples"
    return name, lambda: em.run_tcav(net, "1", sets, negatives, data, **options)


def discovery(samples, device):
    net = nn.Sequential(nn.Conv2d(3, 128, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def run(samples):
        data = (torch.randn(20, 3, 16, 16) for _ in range(samples // 20))
        em.discover_concepts(net.to(device), "1", data, target=0, progress=False)

    run(20)
    return f"discover_concepts on {samples:,} samples of 256 positions x 128 channels", lambda: run(samples)


def measure(job, size, device):
    """The job's name, the peak bytes that it adds, and its seconds."""
    name, work = job(size, device)
    process, done = psutil.Process(), threading.Event()
    used = torch.cuda.max_memory_allocated if device.type == "cuda" else lambda: process.memory_info().rss
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    readings = [used()]

    def watch():
        while not done.wait(0.001):
            readings.append(used())

    watcher, start = threading.Thread(target=watch, daemon=True), time.perf_counter()
    watcher.start()
    work()
    done.set()
    return name, max(*readings, used()) - readings[0], time.perf_counter() - start


def main(device):
    jobs = [(one_update, (1024, 3, 224, 224)), (one_update, (128, 1_048_576))]
    jobs += [(validation, 5_000), (validation, 50_000), (wide_study, 1), (wide_study, 20)]
    jobs += [(large_study, size) for size in [(100, 50, 50), (1000, 50, 50), (10, 2, 5_000), (10, 2, 50_000)]]
    jobs += [(discovery, 200), (discovery, 2000)]
    for job, size in jobs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), quieten) as pool:
            name, peak, seconds = pool.submit(measure, job, size, device).result()
        print(f"{name}: +{peak / 2**20:.0f} MiB at the peak, {seconds:.2f} s", flush=True)
