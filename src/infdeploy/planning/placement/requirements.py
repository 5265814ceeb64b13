"""Decides whether a GPU or a host meets what a template requires. What is not known counts as met."""

from __future__ import annotations

import re

from infdeploy.planning.facts.host import Gpu, HostFacts
from infdeploy.project.model.service import Service

# Sizes on the box mislead: a "48 GB" L40S has 45 GiB, and a kernel keeps some of the RAM for itself.
SOLD_SIZE_TOLERANCE = 0.9
_MIB_PER_GB = 1e9 / (1 << 20)


def gpu_objection(gpu: Gpu, facts: HostFacts, service: Service, is_ours: bool) -> str | None:
    """Says why a GPU does not suit a service, if it does not.

    `is_ours` means that a replica holds it, so the memory in use there is not lost.
    """
    wanted, types = service.template.requirements, service.template.gpu_types
    # A GB10 reports no memory of its own; it uses the machine's.
    total = gpu.memory_mib or (facts.machine.ram_mib if gpu.name else None)
    free = total if is_ours or gpu.free_mib is None else gpu.free_mib
    if gpu.mig:
        return "is split by MIG"
    if types and not any(map(gpu.is_a, types)):
        return f"({gpu.name}) is none of the template's types: {', '.join(types)}"
    if _falls_short(gpu.compute_capability, wanted.compute_capability):
        return f"has compute capability {gpu.compute_capability}, below {wanted.compute_capability}"
    if total and _falls_short(total / 1024 / SOLD_SIZE_TOLERANCE, wanted.gpu_size_gb):
        return f"has {total / 1024:.0f} GiB, and the template is for {wanted.gpu_size_gb:g} GB"
    each = (wanted.free_gpu_memory_gb or 0) / max(service.gpu_count, 1)
    if free is not None and free / _MIB_PER_GB < each:
        return f"has {free / _MIB_PER_GB:.1f} GB free, and each has to bring {each:.1f}"
    return None


def host_objection(facts: HostFacts, service: Service, is_staged: bool) -> str | None:
    """Says why a host does not suit a service, if it does not.

    `is_staged` means that the service already has its weights here, so it has had its disk space.
    """
    wanted, machine = service.template.requirements, facts.machine
    if service.gpu_count and facts.gpu_problem:
        return facts.gpu_problem
    if facts.gpus is not None and service.gpu_count and len(facts.gpus) < (wanted.gpus or 0):
        return f"it has {len(facts.gpus)} GPU(s), and the template asks for {wanted.gpus}"
    if _falls_short(machine.cores, wanted.cpus):
        return f"it has {machine.cores} CPU cores, and the template asks for {wanted.cpus:g}"
    if machine.ram_mib and _falls_short(machine.ram_mib / 1024 / SOLD_SIZE_TOLERANCE, wanted.ram_gb):
        return f"it has {machine.ram_mib / 1024:.0f} GiB of RAM, and the template asks for {wanted.ram_gb:g} GB"
    if not is_staged and machine.free_disk_bytes is not None and machine.free_disk_bytes < (wanted.disk_gb or 0) * 1e9:
        return (
            f"it has {machine.free_disk_bytes / 1e9:.0f} GB of free disk, and the template asks for {wanted.disk_gb:g}"
        )
    for what, has, least in (
        ("driver", facts.driver_version, wanted.driver_version),
        ("driver's CUDA", facts.cuda_version, wanted.cuda_version),
    ):
        if has and least and version_numbers(has) < version_numbers(least):
            return f"its {what} is {has}, and the template asks for {least}"
    return None


def version_numbers(text: str) -> tuple[int, ...]:
    """Returns the numbers of the first version in a text, without trailing zeros, so that 13.0 is not below 13.0.0."""
    found = re.search(r"\d{1,9}(\.\d{1,9})*", text)
    return tuple(map(int, re.sub(r"(\.0+)+$", "", found[0]).split("."))) if found else ()


def _falls_short(has: float | None, least: float | None) -> bool:
    return has is not None and least is not None and has < least
