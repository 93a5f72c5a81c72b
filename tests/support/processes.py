"""Starting real processes, on loopback and with a timeout."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch.utils.backend_registration

ROOT = Path(__file__).parents[2]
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


def run_python(*commands, timeout=300):
    """Run some Python command lines side by side, and return what the first one printed."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "PYTHONPATH": str(ROOT)}
    env |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    logs, started = [Path(f"output{number}.txt") for number in range(len(commands))], []
    try:
        for command, log in zip(commands, logs, strict=True):
            with log.open("w") as file:
                arguments = [sys.executable, *map(str, command)]
                started.append(subprocess.Popen(arguments, env=env, stdout=file, stderr=subprocess.STDOUT))
        codes = [process.wait(timeout) for process in started]
    except subprocess.TimeoutExpired:
        codes = ["timeout"]
    finally:
        for process in started:
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
    assert not any(codes), "\n".join([str(codes), *(log.read_text()[-20000:] for log in logs)])
    return logs[0].read_text()
