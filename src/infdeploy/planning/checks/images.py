"""Checks that an image can run on a host, from what its registry says of it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from infdeploy.engines.images import last_name
from infdeploy.findings import Findings
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.placement.requirements import version_numbers
from infdeploy.project.model.service import Service

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.supplies import ImageTraits

_CONSUMER_CARD = re.compile(r"geforce|titan", re.IGNORECASE)

# CUDA 13 dropped Maxwell, Pascal and Volta.
_LEAST_CAPABILITY_OF_CUDA_13 = 7.5


def check_image(
    host: str, facts: HostFacts, service: Service, gpus: Sequence[int], image: ImageTraits, findings: Findings
) -> None:
    origin, architecture = service.origin_of("image"), facts.machine.architecture
    if architecture not in image["architectures"]:
        message = f"{host} is {architecture}, and {service.image} is built for {', '.join(image['architectures'])}"
        findings.error("wrong-architecture", message, f"use an image for {architecture}", origin)
        return
    env = {name: value for name, _, value in (entry.partition("=") for entry in image["env"])} | dict(service.env)
    if not service.gpu_count:
        return
    # NVIDIA's runtime takes spaces for "or" and commas for "and".
    alternatives = env.get("NVIDIA_REQUIRE_CUDA", "").split()
    least = next((found[1] for one in alternatives if (found := re.fullmatch(r"cuda>=([\d.]+)", one))), None)
    least = least or env.get("CUDA_VERSION", "").partition(".")[0]
    # The role's advice is about its own images, and a mirror keeps the last part of their name.
    is_the_engines = last_name(service.image or "") == last_name(service.engine.image or "")
    advice = service.engine.image_advice if is_the_engines else {}
    capabilities = [gpu.compute_capability for gpu in facts.gpus or () if gpu.index in gpus and gpu.compute_capability]
    if capabilities and min(capabilities) < _LEAST_CAPABILITY_OF_CUDA_13 and version_numbers(least) >= (13,):
        message = (
            f"{service.image} is built with CUDA {least}, which needs compute capability "
            f"{_LEAST_CAPABILITY_OF_CUDA_13}, and a GPU of {host} has {min(capabilities)}"
        )
        findings.error("old-gpu", message, advice.get("old-gpu", "use an image built with CUDA 12"), origin)
        return
    if not facts.cuda_version or env.get("NVIDIA_DISABLE_REQUIRE") in ("1", "true"):
        return
    if version_numbers(facts.cuda_version) >= version_numbers(least):
        return
    message = f"{service.image} needs CUDA {least}, and the driver of {host} has {facts.cuda_version}"
    fix = advice.get("old-driver", "upgrade the driver, or use an image built for an older CUDA")
    is_consumer = any(_CONSUMER_CARD.search(gpu.name or "") for gpu in facts.gpus or ())
    if not is_consumer and any(_admits(one, facts.driver_version or "") for one in alternatives):
        findings.warn("old-driver", f"{message}, so it relies on forward compatibility", fix, origin)
    else:
        findings.error("old-driver", message, fix, origin)


def _admits(alternative: str, driver: str) -> bool:
    bounds, has = re.findall(r"driver(>=|<)([\d.]+)", alternative), version_numbers(driver)
    return bool(bounds) and all((has >= version_numbers(bound)) == (sign == ">=") for sign, bound in bounds)
