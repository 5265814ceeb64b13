"""Whether an image can run on a host, from what its registry says of it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from infdeploy.findings import Findings
from infdeploy.planning.facts import HostFacts
from infdeploy.planning.suitability import version_numbers
from infdeploy.project.model import Service

_CONSUMER_CARD = re.compile(r"geforce|titan", re.IGNORECASE)


def check_image(host: str, facts: HostFacts, service: Service, image: Mapping[str, Any], findings: Findings) -> None:
    origin, architecture = service.origin_of("image"), facts.machine.architecture
    if architecture not in image["architectures"]:
        message = f"{host} is {architecture}, and {service.image} is built for {', '.join(image['architectures'])}"
        findings.error("wrong-architecture", message, f"use an image for {architecture}", origin)
        return
    env = {name: value for name, _, value in (entry.partition("=") for entry in image["env"])} | dict(service.env)
    if not service.gpu_count or not facts.cuda_version or env.get("NVIDIA_DISABLE_REQUIRE") in ("1", "true"):
        return
    # NVIDIA's runtime takes spaces for "or" and commas for "and".
    alternatives = env.get("NVIDIA_REQUIRE_CUDA", "").split()
    least = next((found[1] for one in alternatives if (found := re.fullmatch(r"cuda>=([\d.]+)", one))), None)
    least = least or env.get("CUDA_VERSION", "").partition(".")[0]
    if version_numbers(facts.cuda_version) >= version_numbers(least):
        return
    message = f"{service.image} needs CUDA {least}, and the driver of {host} has {facts.cuda_version}"
    fix = "upgrade the driver, or use an image built for an older CUDA"
    is_consumer = any(_CONSUMER_CARD.search(gpu.name or "") for gpu in facts.gpus or ())
    if not is_consumer and any(_admits(one, facts.driver_version or "") for one in alternatives):
        findings.warn("old-driver", f"{message}, so it relies on forward compatibility", fix, origin)
    else:
        findings.error("old-driver", message, fix, origin)


def _admits(alternative: str, driver: str) -> bool:
    bounds, has = re.findall(r"driver(>=|<)([\d.]+)", alternative), version_numbers(driver)
    return bool(bounds) and all((has >= version_numbers(bound)) == (sign == ">=") for sign, bound in bounds)
