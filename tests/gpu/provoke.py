#!/usr/bin/env python3
"""Provoke a real GPU failure, to give `gpuwrap doctor --log` real input.

    provoke.py CASE 2>&1 | gpuwrap doctor --log -

Several cases fill the GPU, so run them only on a card that nobody else uses.
The SpGEMM cases assume a card of 80 GB or more.
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

MIB = 1 << 20


def hold(free_mib: int) -> None:
    """Take all but `free_mib` of the card, until stdin closes."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *args: object) -> None:
        if code := getattr(cuda, name)(*args):
            sys.exit(f"cannot fill the card: {name} gave {code}")

    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    if free.value > free_mib * MIB:
        size = ctypes.c_size_t(free.value - free_mib * MIB)
        call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), size)
    print("full", flush=True)
    sys.stdin.read()


@contextlib.contextmanager
def filled(free_mib: int | None) -> Iterator[None]:
    """Have another process fill the card; it cannot outlive this one."""
    if free_mib is None:
        yield
        return
    command = [sys.executable, __file__, "hold", "--free", str(free_mib)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
        if holder.stdout is None or not holder.stdout.readline():
            sys.exit("the card was not filled")
        yield


def torch_tensor(_side: int) -> None:
    import torch

    torch.ones(1, device="cuda")


def torch_large_tensor(_side: int) -> None:
    import torch

    torch.ones(8192 * MIB, dtype=torch.uint8, device="cuda")


def full_sparse(side: int) -> Any:
    """A sparse matrix whose square takes side**3 intermediate products."""
    import torch

    return torch.ones(side, side, device="cuda").to_sparse()


def spgemm(side: int) -> None:
    import torch

    a = full_sparse(side)
    torch.sparse.mm(a, a)
    print(f"worked, {torch.cuda.max_memory_allocated() // MIB} MiB at peak")


def spgemm_split(side: int) -> None:
    """The count and the remedy that docs/troubleshooting.md gives."""
    import torch

    a = b = full_sparse(side)
    per_row = torch.bincount(b.indices()[0], minlength=b.shape[0])
    products = int(per_row[a.indices()[1]].sum())
    blocks = torch.arange(a.shape[0], device=a.device).chunk(products // 2**28 + 1)
    c = torch.cat([torch.sparse.mm(a.index_select(0, rows), b) for rows in blocks])
    right = products == side**3 and bool((c.to_dense() == side).all())
    print(f"{products} products in {len(blocks)} blocks, right: {right}")


def bad_ordinal(_side: int) -> None:
    import torch

    torch.cuda.set_device(torch.cuda.device_count())


def lightning_ordinal(_side: int) -> None:
    import lightning
    import torch

    lightning.Trainer(accelerator="gpu", devices=[torch.cuda.device_count()])


def no_device(side: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch_tensor(side)


def repeated_mask(side: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,0"
    torch_tensor(side)


def nccl_rank(rank: int, store: str) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl", f"file://{store}", world_size=2, rank=rank)
    dist.all_reduce(torch.ones(1, device="cuda:0"))


def duplicate_gpu(_side: int) -> None:
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            spawn.Process(target=nccl_rank, args=(rank, f"{folder}/store"), daemon=True)
            for rank in range(2)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(30)
    sys.exit(any(rank.exitcode != 0 for rank in ranks))


def jax_array(_side: int) -> None:
    import jax.numpy as jnp

    print(jnp.ones(1).devices())


def jax_no_device(side: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    jax_array(side)


def cupy_array(_side: int) -> None:
    import cupy

    cupy.ones(1)


# The job, the MiB that another process leaves it (None: all), and the matrix side.
CASES: dict[str, tuple[Callable[[int], None], int | None, int]] = {
    "no-context": (torch_tensor, 100, 0),
    "out-of-memory": (torch_large_tensor, 4096, 0),
    "spgemm-workspace": (spgemm, 4096, 1000),
    "spgemm-near-limit": (spgemm, None, 1290),
    "spgemm-too-large": (spgemm, None, 1400),
    "spgemm-split": (spgemm_split, None, 1400),
    "bad-ordinal": (bad_ordinal, None, 0),
    "lightning-ordinal": (lightning_ordinal, None, 0),
    "no-device": (no_device, None, 0),
    "repeated-mask": (repeated_mask, None, 0),
    "duplicate-gpu": (duplicate_gpu, None, 0),
    "jax-no-context": (jax_array, 100, 0),
    "jax-no-device": (jax_no_device, None, 0),
    "cupy-no-context": (cupy_array, 100, 0),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=[*CASES, "hold"])
    parser.add_argument("--free", type=int, metavar="MIB", help="memory to leave free")
    parser.add_argument("--side", type=int, help="rows and columns of the matrix")
    args = parser.parse_args()
    if args.case == "hold":
        hold(args.free or 100)
        return
    job, free_mib, side = CASES[args.case]
    with filled(args.free or free_mib):
        job(args.side or side)


if __name__ == "__main__":
    main()
