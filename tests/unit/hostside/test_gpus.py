"""Reading nvidia-smi: real captures played back, and the stand-in for what no capture has."""

import json
import re
import sys

import pytest

from infdeploy.hostside.gpus import nvidia_smi
from tests.harness.project import CHECKOUT

CAPTURES = CHECKOUT.parent / "shared/samples/nvidia-smi"


def play_back(monkeypatch, path):
    """A capture has every field at once; this answers for those that are asked."""
    sections = {}
    for title, body in re.findall(
        r"^# (\w+ :: [^\n]*)\n(?:# [^\n]*\n)*#{20,}\n(.*?)(?=^#{20,}|\Z)", path.read_text(), re.M | re.S
    ):
        sections[title] = body.strip("\n").splitlines()

    def section(start):
        return next(lines for title, lines in sections.items() if title.startswith(start))

    def smi(*options):
        if not options[0].startswith("--query-"):
            return 0, section({"topo": "capabilities :: topo", "--version": "capabilities :: version"}[options[0]])
        kind, fields = options[0].removeprefix("--").split("=")
        header, *rows = (line.split(", ") for line in section(f"idle :: {kind} "))
        columns = [[name.split(" [")[0] for name in header].index(field) for field in fields.split(",")]
        return 0, [", ".join(row[column].removesuffix(" MiB") for column in columns) for row in rows]

    monkeypatch.setattr(nvidia_smi, "_smi", smi)
    monkeypatch.setattr(nvidia_smi.shutil, "which", lambda _: "nvidia-smi")


@pytest.mark.skipif(not CAPTURES.is_dir(), reason="the captures are not here")
@pytest.mark.parametrize(
    ("capture", "name", "memory", "capability", "mig", "cuda"),
    [
        ("nvidia-h100-80gb-hbm3__590.48.01", "NVIDIA H100 80GB HBM3", 81559, 9.0, False, "13.1"),
        ("nvidia-h100-mig__590.48.01", "NVIDIA H100 80GB HBM3", 81559, 9.0, True, "13.1"),
        ("nvidia-l40s__595.80", "NVIDIA L40S", 46068, 8.9, False, "13.2"),
        ("nvidia-geforce-rtx-2080-super__610.57.04", "NVIDIA GeForce RTX 2080 SUPER", 8192, 7.5, False, "13.3"),
    ],
)
def test_real_captures(monkeypatch, capture, name, memory, capability, mig, cuda):
    play_back(monkeypatch, CAPTURES / f"{capture}.txt")
    seen = nvidia_smi.observe()
    assert (seen["problem"], seen["driver_version"], seen["cuda_version"]) == (None, capture.split("__")[1], cuda)
    [gpu] = seen["gpus"]
    assert (gpu["name"], gpu["memory_mib"], gpu["compute_capability"], gpu["mig"]) == (name, memory, capability, mig)


@pytest.fixture
def observe(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} {CHECKOUT}/tests/harness/standins/nvidia_smi.py "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("STANDIN_GPUS_FILE", str(tmp_path / "gpus.json"))

    def observe(**settings):
        (tmp_path / "gpus.json").write_text(json.dumps(settings))
        return nvidia_smi.observe()

    return observe


# The figures are those of real cards, from the captures of github.com/utkuozdemir/nvidia_gpu_exporter (MIT).
@pytest.mark.parametrize(
    ("name", "total", "free", "capability", "mig", "fabric"),
    [
        ("NVIDIA H100 80GB HBM3", 81559, 81081, 9.0, "Disabled", ("Completed", "Success")),
        ("NVIDIA H100 80GB HBM3", 81559, 81022, 9.0, "Enabled", ("Completed", "Success")),
        ("NVIDIA L40S", 46068, 45460, 8.9, "[N/A]", ("N/A", "N/A")),
        ("NVIDIA GeForce RTX 2080 SUPER", 8192, 7582, 7.5, "[N/A]", ("N/A", "N/A")),
    ],
)
def test_cards_with_and_without_mig_and_a_fabric(observe, name, total, free, capability, mig, fabric):
    fields = {"name": name, "memory.total": total, "memory.free": free, "compute_cap": capability}
    seen = observe(gpus=[{**fields, "mig.mode.current": mig, "fabric.state": fabric[0], "fabric.status": fabric[1]}])
    assert (seen["problem"], seen["driver_version"], seen["cuda_version"]) == (None, "590.48.01", "13.1")
    [gpu] = seen["gpus"]
    assert (gpu["name"], gpu["memory_mib"], gpu["free_mib"]) == (name, total, free)
    assert (gpu["compute_capability"], gpu["mig"]) == (capability, mig == "Enabled")


def test_the_cuda_version_is_found_under_its_name_from_driver_610_on(observe, monkeypatch):
    versions, smi = ["CUDA version : Deprecated", "CUDA UMD version : 13.3"], nvidia_smi._smi
    monkeypatch.setattr(nvidia_smi, "_smi", lambda *words: (0, versions) if "--version" in words else smi(*words))
    assert observe()["cuda_version"] == "13.3"


def test_users_and_links(observe):
    app = {"gpu": 1, "pid": 42, "process_name": "a, b", "used_memory": 1000}
    seen = observe(gpus=4, nvlink=[[0, 2], [1, 3]], compute_apps=[app])["gpus"]
    assert [gpu["nvlinks"] for gpu in seen] == [[2], [3], [0], [1]]
    assert [gpu["holders"] for gpu in seen] == [[], [(42, "a, b")], [], []]
    assert seen[0]["free_mib"] - seen[1]["free_mib"] == 1000


@pytest.mark.parametrize(
    ("state", "status"), [("Completed", "Success"), ("Completed", "N/A"), ("N/A", "Unknown Error")]
)
def test_the_fabrics_status_counts_only_as_an_error_of_a_completed_registration(observe, state, status):
    assert observe(gpus=[{"fabric.state": state, "fabric.status": status}])["problem"] is None


def test_a_gb10_has_no_memory_of_its_own(observe):
    seen = observe(gpus=[{"name": "NVIDIA GB10", "memory.total": "[N/A]"}])
    assert (seen["problem"], seen["gpus"][0]["memory_mib"]) == (None, None)


@pytest.mark.parametrize(
    ("settings", "problem", "left"),
    [
        ({"gpus": 3, "lost": [1]}, "device handle for GPU1", [0, 2]),
        ({"driver_mismatch": True}, "version mismatch", []),
        ({"gpus": 0}, "No devices were found", []),
        ({"gpus": [{}, {"mig.mode.current": "[GPU requires reset]"}]}, "GPU 1 says [GPU requires reset]", [0, 1]),
        ({"gpus": [{"fabric.state": "In Progress"}]}, "fabricmanager", [0]),
        ({"gpus": [{}, {"fabric.status": "Insufficient Resources"}]}, "GPU 1 failed to join the NVLink fabric", [0, 1]),
    ],
)
def test_faults_are_named(observe, settings, problem, left):
    seen = observe(**settings)
    assert problem in seen["problem"]
    assert [gpu["index"] for gpu in seen["gpus"]] == left
