"""Watches the GPUs across a switch: the old server has to let go of them, and the new one has to use them."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Iterable

from ..shared.wire import Call, HostError
from . import nvidia_smi

_RELEASE_TIMEOUT = 300
_DEVICES = "/dev/nvidia"


class GpuWatch:
    """Follows the processes that hold GPU memory through one switch."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._before: set[int] = set()
        self._between: set[int] = set()
        self._lists_our_pids = False

    def before_stop(self, pids: set[int]) -> None:
        self._before = _holders() or set()
        self._lists_our_pids |= bool(self._before & pids)

    def wait_until_freed(self, pids: set[int]) -> None:
        """Waits until these processes hold no GPU memory.

        The driver may hold a process's memory for a good while after the process is gone.
        """
        deadline = time.monotonic() + _RELEASE_TIMEOUT
        while self._before:
            self._between = _holders() or set()
            if not (held := pids & self._between):
                return
            if time.monotonic() > deadline:
                message = f"processes {sorted(held)} still hold GPU memory {_RELEASE_TIMEOUT}s after the stop"
                raise HostError("gpu-held", message, "reset the GPUs, or reboot the host")
            self._call.progress("stopping", "waiting for GPU memory to be freed")
            time.sleep(0.2)

    def require_use(self, pids: set[int]) -> None:
        """Raises `HostError` if the server holds no GPU memory.

        llama.cpp, for one, serves from the CPU and looks healthy when CUDA fails to start.
        """
        now = _holders()
        if now is None or now & pids:
            return
        none_took_its_place = self._before - self._between and not now - self._between
        if self._lists_our_pids or none_took_its_place or _has_no_device_open(pids):
            fix = "look in its log for why CUDA did not start, or set `gpus: 0` if it is meant for the CPU"
            raise HostError("cpu-fallback", "it answers, but holds no GPU memory, so it runs on the CPU", fix)


def _holders() -> set[int] | None:
    with contextlib.suppress(HostError):
        return {pid for _, pid, _ in nvidia_smi.processes()}
    return None


def _has_no_device_open(pids: Iterable[int]) -> bool:
    """Returns whether these processes surely have no NVIDIA device open. It needs no earlier server to compare with."""
    if not os.path.exists(f"{_DEVICES}ctl"):
        return False
    opened = []
    for pid in pids:
        try:
            descriptors = os.listdir(f"/proc/{pid}/fd")
        except FileNotFoundError:
            continue
        except OSError:
            return False
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                opened.append(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return bool(opened) and not any(path.startswith(_DEVICES) for path in opened)
