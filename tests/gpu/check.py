#!/usr/bin/env python3
"""Runs gpuwrap on a real GPU: `python3 tests/gpu/check.py [CHECK...]`.

It needs gpuwrap on PATH, an idle GPU 0 of 16 GiB or more, and PyTorch; the sharing check also
needs JAX, and the rank checks mpirun and torchrun. It uses a lease directory of its own.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

PYTHON = [sys.executable, "-c"]

PRODUCT = """
import time; start = time.time()
import torch
a = torch.ones(2048, 2048, device="cuda")
print(int((a @ a)[0, 0]), start, time.time(), flush=True)
"""
FILL = """
import sys, torch
block = torch.empty(torch.cuda.mem_get_info()[0] - (100 << 20), dtype=torch.uint8, device="cuda")
print("full", flush=True); sys.stdin.read()
"""
JAX = """
import sys, jax.numpy as jnp
a = jnp.ones((512, 512))
print(int((a @ a)[0, 0]), flush=True); sys.stdin.read()
"""
RANK = """
import os, torch
a = torch.ones(64, 64, device="cuda")
os.write(1, f"rank sees {torch.cuda.device_count()} and gets {int((a @ a)[0, 0])}\\n".encode())
"""

Process = subprocess.Popen[str]


def start(*command: str) -> Process:
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def finish(process: Process, status: int = 0) -> tuple[str, str]:
    output, errors = process.communicate(timeout=300)
    assert process.returncode == status, (process.args, process.returncode, output, errors)
    return output, errors


def run(*command: str, status: int = 0) -> tuple[str, str]:
    return finish(start(*command), status)


def line(process: Process, from_stderr: bool = False) -> str:
    stream = process.stderr if from_stderr else process.stdout
    assert stream
    return stream.readline().strip()


def report(*arguments: str) -> Any:
    return json.loads(run("gpuwrap", *arguments, "--json")[0])


def smi(*fields: str) -> list[str]:
    query = f"--query-gpu={','.join(fields)}"
    return run("nvidia-smi", "-i", "0", query, "--format=csv,noheader,nounits")[0].strip().split(", ")


def product() -> str:
    output, notice = run("gpuwrap", "--", *PYTHON, PRODUCT)
    assert output.startswith("2048 "), output
    return notice.strip()


def turns() -> str:
    jobs = [start("gpuwrap", "--", *PYTHON, PRODUCT) for _ in range(4)]
    spans = sorted([float(word) for word in finish(job)[0].split()[1:]] for job in jobs)
    assert all(earlier[1] < later[0] for earlier, later in pairwise(spans)), spans
    return f"four jobs took turns in {spans[-1][1] - spans[0][0]:.1f} s"


def outsider() -> str:
    filler = start(*PYTHON, FILL)
    assert line(filler) == "full"
    refusal = run("gpuwrap", "--no-wait", "true", status=75)[1]
    waiter = start("gpuwrap", "--", *PYTHON, PRODUCT)
    assert "outside processes" in line(waiter, from_stderr=True)
    finish(filler)
    assert finish(waiter)[0].startswith("2048 ")
    return refusal.strip()


def killed() -> str:
    filler = start("gpuwrap", "--", *PYTHON, FILL)
    assert line(filler) == "full"
    waiter = start("gpuwrap", "nvidia-smi", "-i", "0", "--query-gpu=memory.used", "--format=csv,noheader,nounits")
    assert "waiting" in line(waiter, from_stderr=True)
    filler.kill()
    used = int(finish(waiter)[0])
    finish(filler, -9)
    assert used < 1024, used
    return f"the next job found {used} MiB in use"


def verify() -> str:
    details = run("gpuwrap", "-v", "--verify", "always", "true")[1].splitlines()[0]
    assert "a real context on GPU 0 works" in details, details
    return details


def snapshot() -> str:
    uuid, name, free = smi("uuid", "name", "memory.free")
    real = report("explain")
    gpu = real["gpus"][0]
    assert (gpu["uuid"], gpu["name"]) == (uuid, name), gpu
    assert abs((gpu["memory_free"] >> 20) - int(free)) <= 1, (gpu, free)
    Path("saved.toml").write_text(run("gpuwrap", "snapshot")[0])
    replayed = report("explain", "--machine", "saved.toml")
    assert all(real[field] == replayed[field] for field in ("outcome", "devices", "env", "gpus")), replayed
    Path("matrix.txt").write_text(run("nvidia-smi", "topo", "-m")[0])
    assert report("explain", "--machine", "matrix.txt")["devices"] == [0]
    return f"{name}, {free} MiB free by both"


def sharing() -> str:
    share = ["gpuwrap", "--share", "--mem", "25%", "--no-wait", "--", *PYTHON]
    jobs = [start(*share, program) for program in (JAX, JAX, PRODUCT + "import sys; sys.stdin.read()")]
    assert [line(job).split()[0] for job in jobs] == ["512", "512", "2048"]
    status, used = report("status"), int(smi("memory.used")[0])
    table = run("gpuwrap", "status")[0]
    for job in jobs:
        finish(job)
    gpu = status["gpus"][0]
    assert abs((gpu["memory_used"] >> 20) - used) <= 1, (gpu, used)
    assert {process["lease"] for process in gpu["processes"]} == {lease["id"] for lease in status["leases"]}, status
    assert len(status["leases"]) == 3 and not status["problems"], status
    return f"nvidia-smi shows {used} MiB\n{table}"


def ranks(count: int, *launcher: str) -> str:
    Path("rank.py").write_text(RANK)
    output, errors = run(*launcher, "rank.py")
    notices = [said for said in errors.splitlines() if said.startswith("gpuwrap:")]
    assert output.count("rank sees 1 and gets 64") == count and len(notices) == 1, (output, errors)
    return notices[0]


def mpirun() -> str:
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    return ranks(2, "mpirun", "-np", "2", "gpuwrap", "--", sys.executable)


def torchrun() -> str:
    inside = ["torchrun", "--nproc-per-node", "2", "--no-python", "gpuwrap"]
    assert run(*inside, "true", status=1)[1].count("Duplicate GPU detected") == 1
    shared = ranks(2, *inside, "--ranks-per-gpu", "2", sys.executable)
    outside = ranks(1, "gpuwrap", "-n", "1", "--", "torchrun", "--nproc-per-node", "{gpuwrap.count}")
    return f"{shared}\n{outside}"


def doctor() -> str:
    return run("gpuwrap", "doctor")[0] + run("gpuwrap", "doctor", "--peers")[0]


CHECKS: list[Callable[[], str]] = [product, turns, outsider, killed, verify, snapshot, sharing, mpirun, torchrun, doctor]


def main() -> int:
    chosen = [check for check in CHECKS if check.__name__ in sys.argv[1:]] or CHECKS
    failed = 0
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ.update(GPUWRAP_STATE_DIR=f"{directory}/leases", XDG_CONFIG_HOME=directory, CUDA_VISIBLE_DEVICES="0")
        for check in chosen:
            try:
                print(f"ok {check.__name__}: {check()}", flush=True)
            except (AssertionError, OSError, subprocess.TimeoutExpired) as error:
                print(f"FAILED {check.__name__}: {error!r}", flush=True)
                failed += 1
    print(f"{len(chosen) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
