"""What depends on facts that the lab's hosts cannot have."""

import pytest
import yaml

from infdeploy.findings import Findings
from infdeploy.planning.checks.images import check_image
from infdeploy.planning.facts.host import Docker, Gpu, HostFacts, Machine
from tests.harness.paper_fleet import PaperFleet
from tests.harness.project import service


@pytest.mark.parametrize(("access", "unlimited"), [("cdi", True), ("hook", False)])
def test_gpus_and_locked_memory_follow_the_host(offline, access, unlimited):
    fleet = PaperFleet(offline)
    fleet.facts["gpu1"]["docker"] = Docker(gpu_access=access, unlimited_memlock=unlimited)
    steps = fleet.plan(service(image="a:1", gpus=2, runtime="compose"), service("unit", image="a:1", gpus=2, port=9000))
    stack, unit = (next(iter(step.release.files.values())) for step in steps)
    server = yaml.safe_load(stack)["services"]["server"]
    [device] = server["deploy"]["resources"]["reservations"]["devices"]
    if access == "cdi":
        assert (device["driver"], device["device_ids"]) == ("cdi", ["nvidia.com/gpu=0", "nvidia.com/gpu=1"])
        assert "--device nvidia.com/gpu=3" in unit
    else:
        assert (device["driver"], device["device_ids"]) == ("nvidia", ["0", "1"])
        assert r'--gpus "\"device=2,3\""' in unit
    assert ("memlock" in server["ulimits"], "memlock=-1" in unit) == (unlimited, unlimited)


REQUIREMENT = "NVIDIA_REQUIRE_CUDA=cuda>=12.9 brand=tesla,driver>=535,driver<536 brand=tesla,driver>=570,driver<571"


@pytest.mark.parametrize(
    ("env", "card", "driver", "cuda", "severities"),
    [
        (REQUIREMENT, "NVIDIA H100", "580.65.06", "13.0", []),
        (REQUIREMENT, "NVIDIA H100", "570.86.15", "12.8", ["warning"]),
        (REQUIREMENT, "NVIDIA GeForce RTX 4090", "570.86.15", "12.8", ["error"]),
        (REQUIREMENT, "NVIDIA H100", "545.23.08", "12.3", ["error"]),
        ("CUDA_VERSION=12.9.1", "NVIDIA H100", "545.23.08", "12.3", []),
        ("CUDA_VERSION=13.0.1", "NVIDIA H100", "545.23.08", "12.3", ["error"]),
    ],
)
def test_the_driver_is_held_to_the_images_cuda(offline, env, card, driver, cuda, severities):
    [step] = PaperFleet(offline).plan(service(image="a:1", gpus=1))
    known = {"gpus": (Gpu(0, card),), "driver_version": driver, "cuda_version": cuda, "machine": Machine("amd64")}
    findings = Findings()
    check_image(
        "gpu1",
        HostFacts("/", "root", "/root", True, **known),
        step.spec,
        [0],
        {"architectures": ["amd64"], "env": [env]},
        findings,
    )
    assert [finding.severity for finding in findings] == severities
