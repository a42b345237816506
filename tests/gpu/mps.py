#!/usr/bin/env python3
"""Checks and measures `--mps` on a real GPU: `python3 tests/gpu/mps.py [quick | CHECK[=ROUNDS]...]`.

It needs gpuwrap and nvidia-cuda-mps-control on PATH, and an idle GPU 0 of 80 GB or more. Run it as an
ordinary user. It never kills a client, a server or a daemon, even when a check fails.

`quick` runs only the checks that launch no kernel, and gives up after three minutes. Tidying up then takes
30 s at most. The others need PyTorch, and Open MPI for `mpirun`. They take over ten minutes, and must not be
cut short from outside.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from check import PYTHON, Process, finish, line, report, run
from check import start as start_process

CONTROL = "nvidia-cuda-mps-control"
WRAP = ["gpuwrap", "--mps", "--share", "--mem", "4G", "--"]
SECONDS = 2
QUICK_LIMIT_SECONDS = 180

# It waits until all are warm, then prints its steps a second and whether MPS serves it.
TRAIN = """
import ctypes, os, sys, time, torch
from torch import nn
model, count, seconds, barrier = sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), sys.argv[4]
torch.set_num_threads(1)
if model == "small":
    layers, shape = [nn.Conv2d(32, 32, 3, padding=1) for _ in range(4)], (32, 32, 32, 32)
else:
    layers, shape = [nn.Linear(4096, 4096) for _ in range(4)], (4096, 4096)
net = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU()))).cuda()
batch, optimizer = torch.randn(shape, device="cuda"), torch.optim.SGD(net.parameters(), lr=1e-3)
def step():
    optimizer.zero_grad()
    loss = net(batch).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
for _ in range(5):
    step()
open(f"{barrier}/{os.getpid()}", "w").close()
give_up = time.monotonic() + 60
while len(os.listdir(barrier)) < count:
    assert time.monotonic() < give_up, "another job failed"
    time.sleep(0.002)
steps, began = 0, time.monotonic()
while time.monotonic() < began + seconds:
    step()
    steps += 1
rate, served = steps / (time.monotonic() - began), ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(served), 133, 0)
os.write(1, f"{rate} {served.value}\\n".encode())
"""
GREEDY = """
import sys, torch
held = torch.empty(3 << 30, dtype=torch.uint8, device="cuda")
print("holds 3 GiB", flush=True); sys.stdin.read()
torch.empty(8 << 30, dtype=torch.uint8, device="cuda")
"""
# It runs no kernel.
LATE_CONTEXT = """
import ctypes, sys
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
print(cuda.cuInit(0), flush=True); sys.stdin.read()
print(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
"""
# It prints CUDA's result for a context, keeps that until its input closes, and runs no kernel.
HELD_CONTEXT = """
import ctypes, sys
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
print(cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), flush=True); sys.stdin.read()
"""
# It prints CUDA's results for 3 GiB and then for 8 GiB more, and runs no kernel.
ALLOCATE = """
import ctypes
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
print(*(cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(gib << 30)) for gib in (3, 8)))
"""
# It becomes a subreaper, lowers its soft limit on CPU time, and then runs its arguments.
SUBREAPER = """
import ctypes, os, resource, sys
assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0
resource.setrlimit(resource.RLIMIT_CPU, (77, resource.getrlimit(resource.RLIMIT_CPU)[1]))
os.execvp(sys.argv[1], sys.argv[1:])
"""
NO_CHILD = """
import os, sys
try:
    print(os.waitpid(-1, os.WNOHANG), flush=True)
except ChildProcessError:
    print("no child", flush=True)
sys.stdin.read()
"""


class OutOfTime(Exception):
    """The quick checks have reached their time limit."""


def give_up(*_: object) -> None:
    raise OutOfTime


JOBS: list[Process] = []


def start(*command: str) -> Process:
    JOBS.append(start_process(*command))
    return JOBS[-1]


def let_jobs_end() -> None:
    """A failed check may leave clients that wait for their input. Closing it ends them without a signal."""
    for job in JOBS:
        if job.stdin:
            job.stdin.close()
    with suppress(AssertionError):
        await_tidy()


def leftovers() -> list[str]:
    names = []
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            fields = dict(row.partition(":\t")[::2] for row in status.read_text().splitlines())
        except OSError:
            continue
        if fields["Name"] in ("gpuwrap-mps", CONTROL[:15]) and not fields["State"].startswith("Z"):
            names.append(fields["Name"])
    return names + [str(path) for path in Path("/tmp").glob(f"gpuwrap-mps-{os.getuid()}-*")]


def await_tidy() -> float:
    began = time.monotonic()
    while leftovers():
        assert time.monotonic() < began + 10, leftovers()
        time.sleep(0.01)
    return time.monotonic() - began


@contextmanager
def by_hand() -> Iterator[None]:
    run(CONTROL, "-d")
    try:
        yield
    finally:
        # The daemon waits for its clients. A timeout ends only the program that passes the command on.
        subprocess.run([CONTROL], input="quit\n", text=True, check=True, timeout=20)


def training(model: str, count: int) -> list[str]:
    return [*PYTHON, TRAIN, model, str(count), str(SECONDS), tempfile.mkdtemp(dir=".")]


def rate(commands: list[list[str]], count: int, served: bool) -> float:
    jobs = [start(*command) for command in commands]
    rows = [row.split() for job in jobs for row in finish(job)[0].splitlines()]
    assert [row[1] for row in rows] == [str(int(served))] * count, rows
    return sum(float(row[0]) for row in rows)


def compare(rounds: int, count: int, commands: Callable[[list[str]], list[list[str]]], wrap: list[str]) -> str:
    def measure(way: str) -> float:
        await_tidy()
        if way != "by hand":
            return rate(commands(wrap if way == "gpuwrap" else []), count, way == "gpuwrap")
        with by_hand():
            return rate(commands([]), count, True)

    ways = ["plain", "by hand", "gpuwrap"]
    rates: dict[str, list[float]] = {way: [] for way in ways}
    for turn in range(rounds):
        for way in ways[turn % 3 :] + ways[: turn % 3]:
            rates[way].append(measure(way))
    plain, hand, own = (statistics.median(rates[way]) for way in ways)
    rows = [f"  {way}: {' '.join(f'{one:.1f}' for one in rates[way])} steps a second" for way in ways]
    return "\n".join([f"medians: {own / plain:.3f} of plain sharing, {own / hand:.3f} of MPS by hand", *rows])


def small(rounds: int = 5) -> str:
    return compare(rounds, 8, lambda wrap: [wrap + training("small", 8)] * 8, WRAP)


def large(rounds: int = 3) -> str:
    return compare(rounds, 4, lambda wrap: [wrap + training("large", 4)] * 4, WRAP)


def mpirun(rounds: int = 5) -> str:
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", "8"]
    return compare(rounds, 8, lambda wrap: [launcher + wrap + training("small", 8)], ["gpuwrap", "--mps", "--"])


def cap() -> str:
    command = training("small", 3)
    neighbours, greedy = [start(*WRAP, *command) for _ in range(2)], start(*WRAP, *PYTHON, GREEDY)
    assert line(greedy) == "holds 3 GiB"
    status = report("status")
    while len(os.listdir(command[-1])) < 2 and all(job.poll() is None for job in neighbours):
        time.sleep(0.01)
    Path(command[-1], "go").touch()
    error = finish(greedy, 1)[1].splitlines()[-1]
    assert "OutOfMemoryError" in error, error
    assert [finish(job)[0].split()[1] for job in neighbours] == ["1", "1"]
    assert [lease["mps"] for lease in status["leases"]] == [True] * 3 and not status["problems"], status
    return error[:90]


def outliving() -> str:
    client = start(*WRAP, *PYTHON, LATE_CONTEXT)
    assert line(client) == "0"
    run("gpuwrap", "release", "--force", report("status")["leases"][0]["id"])
    time.sleep(1.5)
    assert finish(client)[0] == "0\n"
    return "a client with no lease and no context kept its daemon"


def budget() -> str:
    assert run(*WRAP, *PYTHON, ALLOCATE)[0] == "0 2\n"
    return "under --mem 4G, 3 GiB fit and 8 GiB more do not"


def uncapped() -> str:
    script = 'gpuwrap release >/dev/null && exec gpuwrap --mps -- "$@"'
    assert run(*WRAP, "sh", "-c", script, "sh", *PYTHON, ALLOCATE)[0] == "0 0\n"
    return "a whole GPU has no cap from a lease that has ended"


def clients() -> str:
    driver = run("nvidia-smi", "-i", "0", "--query-gpu=driver_version", "--format=csv,noheader")[0]
    limit = 60 if int(driver.split(".")[0]) >= 590 else 48
    small_share = ["gpuwrap", "--mps", "--share", "--mem", "100M"]
    jobs = [start(*small_share, "--", *PYTHON, HELD_CONTEXT) for _ in range(limit)]
    results = [line(job) for job in jobs]
    assert results == ["0"] * limit, results
    assert f"at most {limit} " in run(*small_share, "--no-wait", "--", "true", status=75)[1]
    waiter = start(*small_share, "--", *PYTHON, HELD_CONTEXT)
    assert "waiting" in line(waiter, from_stderr=True)
    finish(jobs.pop())
    result = line(waiter)
    assert result == "0", result
    for job in [*jobs, waiter]:
        finish(job)
    return f"{limit} jobs got a context, and one more waited and got its own once the first had ended"


def pipe_directory() -> Path:
    return Path(report("explain", *WRAP[1:-1])["env"]["CUDA_MPS_PIPE_DIRECTORY"])


def daemon_pid() -> int:
    return int((pipe_directory() / f"{CONTROL}.pid").read_text())


def steady() -> str:
    """The keeper replaces a daemon that loses a file, so a real daemon must not remove one of its own."""
    holder = start(*WRAP, *PYTHON, NO_CHILD)
    assert line(holder) == "no child"
    first = daemon_pid()
    for _ in range(2):
        assert run(*WRAP, *PYTHON, LATE_CONTEXT)[0] == "0\n0\n"
        time.sleep(2.5)
    last, files = daemon_pid(), sorted(os.listdir(pipe_directory()))
    children = [pid for task in Path(f"/proc/{last}/task").iterdir() for pid in (task / "children").read_text().split()]
    names = [Path(f"/proc/{pid}/comm").read_text().strip() for pid in (last, *children)]
    finish(holder)
    assert first == last and names == [CONTROL[:15]] * 2, (first, last, names)
    return f"one daemon, whose child is the server, served throughout; its files are {' '.join(files)}"


def detached() -> str:
    job = start(*PYTHON, SUBREAPER, *WRAP, *PYTHON, NO_CHILD)
    children, limits = line(job), Path(f"/proc/{daemon_pid()}/limits").read_text()
    finish(job)
    assert children == "no child" and limits.partition("Max cpu time")[2].split()[0] != "77", (children, limits)
    return "a subreaper has no keeper to wait for, and the daemon lacks its limit on CPU time"


def foreign() -> str:
    with by_hand():
        assert run(*WRAP, *PYTHON, LATE_CONTEXT)[0] == "0\n0\n"
        status = report("status")
        assert len(status["gpus"][0]["processes"]) == 1 and not status["problems"], status
        assert "gpuwrap-mps" not in leftovers()
        Path("saved.toml").write_text(run("gpuwrap", "snapshot")[0])
        real, replayed = report("explain"), report("explain", "--machine", "saved.toml")
        assert real["env"] == replayed["env"], (real, replayed)
    return "a daemon started by hand was used and left, and its idle server is no outsider"


def joining(rounds: int = 60) -> str:
    def launch(command: list[str]) -> float:
        began = time.perf_counter()
        subprocess.run([*command, "true"], check=True, stderr=subprocess.DEVNULL)
        return (time.perf_counter() - began) * 1000

    without = [word for word in WRAP if word != "--mps"]
    # This launch pays for the trial, which the timed ones then skip.
    launch(without)
    alone, first = launch(without), launch(WRAP)
    holder = start(*WRAP, *PYTHON, LATE_CONTEXT)
    assert line(holder) == "0"
    pairs = [(launch(without), launch(WRAP)) for _ in range(rounds)]
    finish(holder)
    ended = await_tidy()
    plain, added = statistics.median(a for a, _ in pairs), statistics.median(b - a for a, b in pairs)
    assert ended < 2, ended
    return f"joining adds {added:.2f} ms to {plain:.1f}; starting, {first - alone:.0f} ms; all gone in {ended:.2f} s"


def passes(check: Callable[..., str], rounds: list[str]) -> bool:
    try:
        said = check(*map(int, rounds))
        await_tidy()
        assert not report("status")["gpus"][0]["processes"]
    except (AssertionError, OSError, subprocess.SubprocessError) as error:
        print(f"FAILED {check.__name__}: {error!r}", flush=True)
        let_jobs_end()
        return False
    print(f"ok {check.__name__}: {said}", flush=True)
    return True


def main() -> int:
    quick: list[Callable[..., str]] = [joining, outliving, budget, uncapped, steady, detached, foreign, clients]
    slow: list[Callable[..., str]] = [cap, small, mpirun, large]
    checks = {check.__name__: check for check in quick + slow}
    chosen = sys.argv[1:] or list(checks)
    if chosen == ["quick"]:
        chosen = [check.__name__ for check in quick]
        signal.signal(signal.SIGALRM, give_up)
        signal.alarm(QUICK_LIMIT_SECONDS)
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chdir(directory)
        os.environ.update(GPUWRAP_STATE_DIR=f"{directory}/leases", XDG_CONFIG_HOME=directory)
        os.environ.update(CUDA_MPS_PIPE_DIRECTORY=f"{directory}/mps", CUDA_MPS_LOG_DIRECTORY=directory)
        gpu = run("nvidia-smi", "-i", "0", "--query-gpu=uuid,name,driver_version", "--format=csv,noheader")[0]
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu.split(",")[0]
        print(gpu.partition(", ")[2].strip(), flush=True)
        try:
            passed = [passes(checks[name], rounds) for name, *rounds in (word.split("=") for word in chosen)]
        except OutOfTime:
            print(f"FAILED: the quick checks took over {QUICK_LIMIT_SECONDS} s", flush=True)
            let_jobs_end()
            return 1
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
