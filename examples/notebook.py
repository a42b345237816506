"""A notebook's first cell: hold a GPU until the kernel ends or restarts.

Run it before importing torch, jax or cupy: CUDA reads its variables only once.
"""

import json
import os
import subprocess


def _gpuwrap(*arguments: str) -> None:
    """Run gpuwrap, and make the changes that it asks for in this environment."""
    command = ["gpuwrap", *arguments, "--format", "json"]
    result = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    answer = json.loads(result.stdout)
    if "error" in answer:
        raise RuntimeError(answer["error"])
    os.environ.update(answer["env"])
    for name in answer["unset"]:
        os.environ.pop(name, None)


def reserve_gpus(*options: str) -> None:
    """Reserve with the options of a launch, unless this kernel already has."""
    if os.environ.get("NOTEBOOK_WITH_GPUS") != str(os.getpid()):
        _gpuwrap("reserve", "--pid", str(os.getpid()), *options)
        os.environ["NOTEBOOK_WITH_GPUS"] = str(os.getpid())


def release_gpus() -> None:
    """End the reservation. Memory that a framework holds stays in use."""
    if os.environ.pop("NOTEBOOK_WITH_GPUS", None) == str(os.getpid()):
        _gpuwrap("release")


reserve_gpus("--gpus", "1", "--timeout", "1m")
