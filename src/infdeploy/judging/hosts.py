"""Judges a host's GPUs, driver and disks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.judging.model import Disk, GpuStatus, HostStatus, Trouble
from infdeploy.planning.facts.host import HostFacts
from infdeploy.project.model.host import Host

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.health import GpuReadings, HostHealth


# Those that NVIDIA's catalogue lays at the hardware or its firmware. The others are mostly a program's own doing.
_GRAVE_XIDS = frozenset({48, 62, 64, 74, 79, 95, 119, 120, 140, 143})
_GRAVE_THROTTLES = ("hardware slowdown", "overheating", "power brake")
_LEAST_FREE_SHARE, _AMPLE_BYTES = 0.03, 10e9
_REPAIR = "reset the GPU or reboot the host; to take it out of service, set its infdeploy_state: maintenance"


def list_gpus(host: Host, facts: HostFacts | None) -> tuple[GpuStatus, ...]:
    """Lists the GPUs that a host has, and those that the inventory or a replica counts on."""
    declared = range(host.gpus.count or 0) if host.gpus else ()
    if facts is None:
        return tuple(map(GpuStatus, declared))
    found = {
        gpu.index: GpuStatus(
            gpu.index, gpu.name, memory_mib=gpu.memory_mib, foreign_processes=tuple(gpu.foreign_processes)
        )
        for gpu in facts.gpus or ()
    }
    own = (one.release for service in host.services for one in facts.replicas_of(service, host) if one.release)
    used = {index for release in own for index in release.gpus} if facts.gpu_problem or found else set()
    # A driver that lists none says nothing of any one card.
    return tuple(
        found.get(index) or GpuStatus(index, is_missing=bool(found))
        for index in sorted({*range(max(found, default=0)), *found, *declared, *used})
    )


def judge_host(host: Host, facts: HostFacts, seen: HostHealth) -> HostStatus:
    gpu_health = seen["gpus"] or {"cards": {}, "stray_xids": {}}
    gpus = tuple(_with_readings(gpu, gpu_health["cards"].get(str(gpu.index))) for gpu in list_gpus(host, facts))
    disks = tuple(Disk(**one) for one in seen["disks"])
    troubles = [*gpu_troubles(facts, gpus), *_stray_events(gpu_health["stray_xids"]), *_full_disks(disks)]
    return HostStatus(
        host.name, "degraded" if troubles else "healthy", tuple(troubles), facts.driver_version, gpus, disks
    )


def gpu_troubles(facts: HostFacts, gpus: tuple[GpuStatus, ...]) -> Iterator[Trouble]:
    """Yields the troubles of these GPUs, and of the driver that all of them need."""
    problem = facts.gpu_problem or ""
    for gpu in gpus:
        if gpu.is_missing:
            yield Trouble("gpu-lost", f"GPU {gpu.index} is missing", _REPAIR)
        elif gpu.faults:
            yield Trouble("gpu-fault", f"GPU {gpu.index} has {' and '.join(gpu.faults)}", _REPAIR)
    if gpus and "version mismatch" in problem:
        yield Trouble("driver-mismatch", "the driver was upgraded under its loaded module", "reboot the host")
    elif gpus and problem and not any(gpu.is_missing for gpu in gpus):
        condition = "gpu-lost" if "device handle" in problem else "driver"
        yield Trouble(condition, problem, "repair the driver, or reboot the host")


def _with_readings(gpu: GpuStatus, readings: GpuReadings | None) -> GpuStatus:
    if not readings:
        return gpu
    faults = ["uncorrected ECC errors"] if readings["ecc_errors"] else []
    faults += [f"logged Xid {number}" for number in readings["xids"] if number in _GRAVE_XIDS]
    faults += [f"slowed down ({reason})" for reason in readings["throttling"] if reason in _GRAVE_THROTTLES][-1:]
    return replace(
        gpu,
        used_mib=readings["used_mib"],
        temperature=readings["temperature"],
        ecc_errors=readings["ecc_errors"],
        throttling=tuple(readings["throttling"]),
        xids=tuple(readings["xids"]),
        faults=tuple(faults),
    )


def _stray_events(xids: Mapping[str, Sequence[int]]) -> Iterator[Trouble]:
    # A container sees the kernel's log of GPUs that are other tenants'. Only a fall from the bus explains an absence.
    for slot in (slot for slot, numbers in xids.items() if 79 in numbers):
        yield Trouble("gpu-lost", f"the GPU at {slot} has fallen off the bus (Xid 79)", _REPAIR)


def _full_disks(disks: tuple[Disk, ...]) -> Iterator[Trouble]:
    for disk in disks:
        if disk.free_bytes < min(disk.total_bytes * _LEAST_FREE_SHARE, _AMPLE_BYTES):
            yield Trouble("disk-full", f"the disk of {disk.path} is nearly full", "run `infdeploy gc`, or free space")
