"""Starting real processes, on loopback and with a timeout."""

import gc
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch.utils.backend_registration

ROOT = Path(__file__).parents[2]
TIMEOUT = 300
NEEDS_STAND_IN = pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch takes no backend written in Python",
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(processes, port, nodes=1, node=0):
    options = f"--nproc-per-node={processes} --nnodes={nodes} --node-rank={node} --master-port={port}"
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", *options.split()]


def _environment():
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "PYTHONPATH": str(ROOT)}
    return env | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}


def run_python(*commands):
    """Run some Python command lines side by side, and return what the first one printed."""
    env, logs, started = _environment(), _logs(len(commands)), []
    try:
        for command, log in zip(commands, logs, strict=True):
            with log.open("w") as file:
                arguments = [sys.executable, *map(str, command)]
                started.append(subprocess.Popen(arguments, env=env, stdout=file, stderr=subprocess.STDOUT))
        codes = [process.wait(TIMEOUT) for process in started]
    except subprocess.TimeoutExpired:
        codes = ["timeout"]
    finally:
        _kill(process.pid for process in started if process.poll() is None)
    return _output(codes, logs)


def run_forked(script, *arguments, ranks=None):
    """Run a script, with `ranks` as torchrun would, and return what the first process printed.

    Importing torch, Lightning and transformers takes ten seconds, so the processes fork from a server that has them.
    """
    context, env, logs = multiprocessing.get_context("forkserver"), _environment(), _logs(ranks or 1)
    context.set_forkserver_preload(
        ["explainmetrics.callbacks", "explainmetrics.huggingface", "torch._dynamo", __name__]
    )
    started = []
    for rank, log in enumerate(logs):
        own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0}
        own = {name: str(value) for name, value in own.items()} | {"TORCHELASTIC_RUN_ID": "test"} if ranks else {}
        started.append(context.Process(target=_main, args=([*map(str, (script, *arguments))], env | own, log)))
        started[-1].start()
    deadline = time.monotonic() + TIMEOUT
    try:
        for process in started:
            process.join(max(0, deadline - time.monotonic()))
        codes = ["timeout" if process.is_alive() else process.exitcode for process in started]
    finally:
        _kill(process.pid for process in started if process.is_alive())
    return _output(codes, logs)


def _main(argv, env, log):
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)  # a DataLoader's workers start as they do in a script
    torch.set_num_threads(1)
    gc.set_threshold(100_000)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def _logs(count):
    return [Path(f"output{number}.txt").resolve() for number in range(count)]


def _kill(ids):
    for pid in ids:
        with suppress(psutil.NoSuchProcess):
            for member in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
                member.kill()


def _output(codes, logs):
    assert not any(codes), "\n".join([str(codes), *(log.read_text()[-20000:] for log in logs)])
    return logs[0].read_text()
