#!/usr/bin/env python3
"""Checks and measures `--measure`, `--mem auto` and `--retry`: `python3 tests/gpu/measure.py [CHECK...]`.

It needs gpuwrap and nvidia-cuda-mps-control on PATH, an idle GPU 0 of 80 GB or more, PyTorch and JAX.
Run it as an ordinary user. `seeds` takes up to four minutes, `grid` seven, and the others together three.
It kills nothing that is on the GPU, and starts no step that could end after MEASURE_SECONDS (default 900).
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from check import PYTHON, Process, line, report, run, start
from mps import await_tidy

MIB = 1 << 20
GIB = 1 << 30
RUNS = 12
DEADLINE = time.monotonic() + float(os.environ.get("MEASURE_SECONDS", "900"))

# A small convolutional net. It trains for a number of steps, and prints its steps a second.
SMALL = """
import sys, time, torch
from torch import nn
steps, seed = int(sys.argv[1]), int(sys.argv[-1])
torch.set_num_threads(1); torch.manual_seed(seed)
net = nn.Sequential(*(part for _ in range(4) for part in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()))).cuda()
batch, optimizer = torch.randn(32, 32, 32, 32, device="cuda"), torch.optim.SGD(net.parameters(), lr=1e-3)
def train(count):
    began = time.monotonic()
    for _ in range(count):
        optimizer.zero_grad()
        loss = net(batch).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
    return count / (time.monotonic() - began)
train(5)
print(train(steps), flush=True)
"""
# ResNet-18. It trains on 10,240 random images, in batches of the given size.
RESNET = """
import sys, torch
from torch import nn
batch, seed = int(sys.argv[1]), int(sys.argv[-1])
torch.set_num_threads(1); torch.manual_seed(seed)
def conv(a, b, size, stride):
    return nn.Sequential(nn.Conv2d(a, b, size, stride, size // 2, bias=False), nn.BatchNorm2d(b))
class Block(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.body = nn.Sequential(conv(a, b, 3, b // a), nn.ReLU(True), conv(b, b, 3, 1))
        self.skip = nn.Identity() if a == b else conv(a, b, 1, 2)
    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu_()
widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
net = nn.Sequential(conv(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1), *map(Block, widths, widths[1:]),
                    nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)).cuda()
images, labels = torch.randn(batch, 3, 224, 224, device="cuda"), torch.randint(1000, (batch,), device="cuda")
optimizer = torch.optim.SGD(net.parameters(), lr=1e-2, momentum=0.9)
for _ in range(10240 // batch):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(net(images), labels)
    loss.backward()
    optimizer.step()
    loss.item()
"""
# A large one. It says when it is warm, and then trains for a number of seconds.
LARGE = """
import sys, time, torch
from torch import nn
net = nn.Sequential(*(part for _ in range(6) for part in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()))).cuda()
batch = torch.randn(128, 64, 128, 128, device="cuda")
def step():
    net.zero_grad()
    loss = net(batch).square().mean()
    loss.backward()
    loss.item()
step()
print("warm", flush=True); sys.stdin.readline()
end = time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    step()
"""
JAX = """
import time, jax.numpy as jnp
a, end = jnp.ones((16384, 16384)), time.monotonic() + 1
for _ in range(3):
    total = float((a @ a)[0, 0])
time.sleep(max(0.5, end - time.monotonic()))
print(total)
"""
# It holds a number of GiB for a number of seconds, and runs no kernel.
HOLD = """
import ctypes, sys, time
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(int(sys.argv[1]) << 30)) == 0, "out of memory"
time.sleep(float(sys.argv[2]))
"""
# Prints to whom the driver books the load of the last second.
BOOKED = """
import ctypes, time
class Sample(ctypes.Structure):
    _fields_ = [("pid", ctypes.c_uint), ("time", ctypes.c_uint64), ("load", ctypes.c_uint * 4)]
def name(pid):
    try:
        return open(f"/proc/{pid}/comm").read().strip()
    except OSError:
        return "?"
nvml, gpu, samples, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (Sample * 1024)(), ctypes.c_uint(1024)
nvml.nvmlInit_v2(); nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu))
since, began = ctypes.c_uint64(int((time.time() - 1) * 1e6)), time.perf_counter()
code = nvml.nvmlDeviceGetProcessUtilization(gpu, samples, ctypes.byref(count), since)
took, found = (time.perf_counter() - began) * 1000, samples[: count.value if code == 0 else 0]
print(f"code {code} in {took:.2f} ms:", ", ".join(f"{name(one.pid)} {one.pid} {one.load[0]}%" for one in found))
"""


def need(seconds: float) -> None:
    """A client of MPS must not be killed by whoever limits this script's time."""
    assert time.monotonic() + seconds < DEADLINE, f"too little time is left for a step of up to {seconds:.0f} s"


def say(text: str) -> None:
    print(f"  {text}", flush=True)


def records(name: str) -> list[Any]:
    return [record for record in report("status", "--history")["history"] if record["name"] == name]


def finish_all(jobs: list[Process]) -> list[str]:
    """Lets every job end before it looks at any status."""
    results = [job.communicate() for job in jobs]
    failures = [errors[-600:] for job, (_, errors) in zip(jobs, results, strict=True) if job.returncode]
    assert not failures, failures
    return [output for output, _ in results]


def go(job: Process) -> None:
    assert job.stdin
    job.stdin.write("\n")
    job.stdin.flush()


def peak() -> str:
    errors = []
    for name, options in ("plain", []), ("mps", ["--mps"]):
        need(60)
        with tempfile.TemporaryFile("w+", dir=".") as log:
            query = ["--query-compute-apps=process_name,used_memory", "--format=csv,noheader,nounits"]
            smi = subprocess.Popen(["nvidia-smi", "-i", "0", *query, "-lms", "50"], stdout=log)
            try:
                said = run("gpuwrap", "--measure", "--name", name, *options, "--", *PYTHON, LARGE, "3")[1]
            finally:
                smi.terminate()
                smi.wait()
            log.seek(0)
            figures = [row.rpartition(",")[2].strip() for row in log]
        shown, own = max(int(figure) for figure in figures if figure.isdigit()), records(name)[-1]["peak_memory"] / MIB
        say(f"{name}: {own:.0f} MiB, and nvidia-smi shows {shown}; {said.splitlines()[-1]}")
        errors.append(abs(own / shown - 1))
        await_tidy()
    assert max(errors) <= 0.02, errors
    return f"the peaks differ from nvidia-smi's by at most {max(errors):.2%}"


def jax() -> str:
    for _ in range(2):
        need(60)
        said = run("gpuwrap", "--mps", "--mem", "auto", "--name", "jax", "--", *PYTHON, JAX)[1]
        say(" | ".join(row for row in said.splitlines() if row.startswith("gpuwrap: ")))
    peaks, total = [record["peak_memory"] for record in records("jax")], report("status")["gpus"][0]["memory_total"]
    plan = run("gpuwrap", "explain", "--json", "--mem", "auto", "--name", "jax", "--", *PYTHON, JAX)[0]
    budget = json.loads(plan)["learnt"]["budget"]
    assert "from 1 earlier run" in said and 2 * GIB < max(peaks) < total / 4, (peaks, said)
    return f"peaks of {peaks[0] // MIB} and {peaks[1] // MIB} MiB; a budget of {budget // MIB} of {total // MIB}"


def retry() -> str:
    need(30)
    wrap = ["gpuwrap", "--mps", "--mem", "auto", "--retry", "--name", "retry", "--"]
    # The size is kept off the command line, so that the learner cannot see it grow.
    job = ["sh", "-c", 'exec "$@" $GIB 0.5', "sh", *PYTHON, HOLD]
    said = [run("sh", "-c", f'GIB={size} "$@" </dev/null', "sh", *wrap, *job)[1] for size in (2, 2, 6)][-1]
    assert [record["exit"] for record in records("retry")] == [0, 0, 1, 0], said
    return next(row for row in said.splitlines() if "running it again" in row)


def loads() -> str:
    for name, options in ("shared", []), ("shared-mps", ["--mps"]):
        need(70)
        wrap = ["gpuwrap", "--measure", "--name", name, "--share", "--mem", "16G", *options, "--"]
        jobs = [start(*wrap, *PYTHON, LARGE, "5") for _ in range(2)]
        try:
            assert [line(job) for job in jobs] == ["warm"] * 2
            for job in jobs:
                go(job)
            time.sleep(2.5)
            say(f"{name}: the driver's own answer has {run(*PYTHON, BOOKED)[0].strip()}")
        finally:
            finish_all(jobs)
        figures = [(record["busy"], record["seconds"], record["peak_memory"] // MIB) for record in records(name)]
        say(f"{name}: percent busy, seconds and MiB of two jobs that trained together for 5 s: {figures}")
        assert all(busy is None or 0 < busy * seconds / 5 < 80 for busy, seconds, _ in figures), figures
        await_tidy()
    return "neither job was given the whole GPU's load"


def delay(rounds: int = 60) -> str:
    def until_start(*options: str) -> float:
        began = time.time_ns()
        return (int(run("gpuwrap", *options, "--", "date", "+%s%N")[0]) - began) / 1e6

    need(30)
    pairs = [(until_start(), until_start("--measure")) for _ in range(rounds)]
    plain, added = statistics.median(a for a, _ in pairs), statistics.median(b - a for a, b in pairs)
    assert added <= 5, (plain, added)
    return f"--measure adds {added:.2f} ms to the {plain:.1f} before the command starts"


def cpu_seconds(pids: list[int]) -> float:
    """The clock of a process counts all its threads, including the one that NVML starts."""
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids)


def children(parent: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(stat.read_text().rpartition(") ")[2].split()[1]) == parent:
                found.append(int(stat.parent.name))
        except OSError:
            continue
    return found


def cpu() -> str:
    parts = []
    share = ["--share", "--mem", "16G"]
    for options, neighbours in ([], 0), (share, 0), (share, 1):
        need(60)
        others = [start("gpuwrap", *share, "--", *PYTHON, HOLD, "1", "20") for _ in range(neighbours)]
        job = start("gpuwrap", "--measure", *options, "--", *PYTHON, LARGE, "5")
        try:
            assert line(job) == "warm"
            own = [pid for pid in children(job.pid) if Path(f"/proc/{pid}/comm").read_text().strip() == "gpuwrap"]
            assert len(own) == 1, own
            go(job)
            before, began = cpu_seconds([job.pid, *own]), time.monotonic()
            time.sleep(4.5)
            parts.append((cpu_seconds([job.pid, *own]) - before) / (time.monotonic() - began))
        finally:
            finish_all([job, *others])
    said = f"parent and sampler use {parts[0]:.2%} of a core, {parts[1]:.2%} with a share, {parts[2]:.2%} beside another job"
    assert max(parts) <= 0.01, said
    return said


def slowdown(rounds: int = 3) -> str:
    rates: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(rounds):
        for is_measured in turn % 2 == 1, turn % 2 == 0:
            need(45)
            options = ["--measure"] if is_measured else []
            rates[is_measured].append(float(run("gpuwrap", *options, "--", *PYTHON, SMALL, "1350", "0")[0]))
    for is_measured, own in rates.items():
        say(f"{'with' if is_measured else 'without'} --measure: {' '.join(f'{one:.0f}' for one in own)} steps a second")
    return f"the median with --measure is {statistics.median(rates[True]) / statistics.median(rates[False]):.3f} of that without"


def together(title: str, launches: list[list[str]]) -> float:
    need(150 if RESNET in launches[0] else 90)
    await_tidy()
    began = time.monotonic()
    finish_all([start("sh", "-c", 'exec gpuwrap "$@" </dev/null', "sh", *launch) for launch in launches])
    took = time.monotonic() - began
    say(f"{title}: {took:.1f} s")
    return took


def sweep(name: str, commands: list[list[str]], least_gain: float, most_cost: float) -> str:
    def auto(title: str, own_name: str, *options: str) -> float:
        return together(title, [[*options, "--mem", "auto", "--name", own_name, "--", *it] for it in commands])

    # The first run reads PyTorch from the disk.
    need(90)
    run("gpuwrap", "--", *commands[0])
    began = time.monotonic()
    # Each three runs in a row differ only in their seeds, so one of them is timed for all.
    for command in commands[::3]:
        need(40)
        run("gpuwrap", "--measure", "--name", f"{name}-alone", "--", *command)
    serial = 3 * (time.monotonic() - began)
    peaks = [record["peak_memory"] // MIB for record in records(f"{name}-alone") for _ in range(3)]
    say(f"one at a time: {serial:.1f} s, with peaks of {peaks} MiB")
    first = auto("the first sweep with --mps --mem auto --retry", name, "--mps", "--retry")
    second = auto("the second", name, "--mps", "--retry")
    # gpuwrap adds 1 GiB for the context.
    budgets = [f"{max(peak * 11 // 10 - 1024, 100)}M" for peak in peaks]
    launches = [["--mps", "--share", "--mem", size, "--", *it] for size, it in zip(budgets, commands, strict=True)]
    by_hand = together("--mps --share with budgets set by hand", launches)
    auto("the first sweep with --mem auto alone", f"{name}-plain")
    again = len(records(name)) - 2 * len(commands)
    said = (
        f"the first sweep is {serial / first:.2f} times as fast as one at a time; the second takes "
        f"{second / by_hand:.2f} of the time with budgets set by hand; no run was lost, and {again} ran twice"
    )
    assert serial / first >= least_gain and second / by_hand <= most_cost and again == 0, said
    return said


def seeds() -> str:
    return sweep("seeds", [[*PYTHON, SMALL, "1350", "--seed", str(seed)] for seed in range(RUNS)], 4, 1.15)


def grid() -> str:
    points = [(batch, seed) for batch in (32, 128, 512, 1024) for seed in range(3)]
    return sweep("grid", [[*PYTHON, RESNET, str(batch), "--seed", str(seed)] for batch, seed in points], 1.3, 1.25)


def main() -> int:
    every: list[Callable[[], str]] = [delay, retry, peak, jax, cpu, loads, slowdown, seeds, grid]
    checks, failed = {check.__name__: check for check in every}, 0
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chdir(directory)
        os.environ.update(GPUWRAP_STATE_DIR=f"{directory}/leases", XDG_CONFIG_HOME=directory)
        os.environ.update(CUDA_MPS_PIPE_DIRECTORY=f"{directory}/mps", CUDA_MPS_LOG_DIRECTORY=directory)
        for name in [name for name in os.environ if name.startswith("XLA_PYTHON_CLIENT_")]:
            del os.environ[name]
        gpu = run("nvidia-smi", "-i", "0", "--query-gpu=uuid,name,driver_version", "--format=csv,noheader")[0]
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu.split(",")[0]
        print(gpu.partition(", ")[2].strip(), flush=True)
        for name in sys.argv[1:] or checks:
            began = time.monotonic()
            try:
                said = checks[name]()
                await_tidy()
                print(f"ok {name} ({time.monotonic() - began:.0f} s): {said}", flush=True)
            except (AssertionError, OSError, subprocess.SubprocessError, LookupError, TypeError, ValueError) as error:
                place = traceback.extract_tb(error.__traceback__)[1].lineno
                print(f"FAILED {name}, at line {place}: {repr(error)[-1200:]}", flush=True)
                failed += 1
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
