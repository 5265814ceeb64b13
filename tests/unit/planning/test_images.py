"""Whether an engine's image can run on a host's driver and GPUs."""

from dataclasses import replace

import pytest

from infdeploy.findings import Findings
from infdeploy.planning.checks.images import check_image
from infdeploy.planning.facts.host import Gpu, assume
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import load_project
from tests.harness.project import service

H100, V100 = Gpu(0, "NVIDIA H100", compute_capability=9.0), Gpu(1, "Tesla V100", compute_capability=7.0)


@pytest.mark.parametrize(
    ("engine", "keys", "needs", "has", "gpu", "code", "fix"),
    [
        ("vllm", {}, "13.2", "12.4", H100, "old-driver", "vllm/vllm-openai:v0.32.0-cu129"),
        ("sglang", {}, "13.0", "12.9", H100, "old-driver", "lmsysorg/sglang:v0.5.19-cu129"),
        ("vllm", {"image": "acme/own:1"}, "13.2", "12.4", H100, "old-driver", "an image built for an older CUDA"),
        ("vllm", {}, "13.2", "13.2", V100, "old-gpu", "older image"),
        ("vllm", {}, "12.9", "13.0", V100, None, None),
        ("vllm", {}, "13.2", "13.2", H100, None, None),
    ],
)
def test_the_fix_names_what_would_work(offline, engine, keys, needs, has, gpu, code, fix):
    offline.playbook(service(template={"engine": engine, "model": "acme/chat"}, **keys))
    host, findings = load_project(Fleet("prod.yml"), Findings()).hosts["gpu1"], Findings()
    facts = replace(assume(host)[0], gpus=(H100, V100), cuda_version=has)
    image = {"architectures": [facts.machine.architecture], "env": [f"NVIDIA_REQUIRE_CUDA=cuda>={needs}"]}
    check_image("gpu1", facts, host.services["chat"], [gpu.index], image, findings)
    assert [(one.code, fix in one.fix) for one in findings] == ([(code, True)] if code else [])
