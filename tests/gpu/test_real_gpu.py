"""What only a real GPU can show. It needs an idle one, PyTorch for CUDA, and `transformers[serving]`."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from infdeploy.hostside.gpus import nvidia_smi
from tests.harness.project import custom, free_port, read_until, service

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="this machine has no NVIDIA GPU"),
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="transformers is not installed"),
]
QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    subprocess.run([sys.executable, Path(__file__).with_name("random_model.py"), folder], check=True, timeout=300)
    return str(folder)


def serving(model, port, device="cuda", before="", name="chat", **keys):
    """`transformers serve`, after the Python statements in `before`."""
    program = f"{before}\nfrom transformers.cli.transformers import main\nmain()"
    template = custom("python serve.py serve", model, model_flag="", args=["--host ${HOST}", "--port ${PORT}"])
    script = Path(model) / f"{abs(hash(program))}.py"
    script.write_text(program)
    inherited = {name: os.environ[name] for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ}
    settings = {"executable": sys.executable, "files": {"serve.py": str(script)}, "env": {**QUIET, **inherited}}
    place = {} if "gpu_share" in keys else {"gpus": 1}
    return service(name, template=template, port=port, args={"device": device}, **settings, **place, **keys)


def holders():
    return {pid for _, pid, _ in nvidia_smi.processes()}


def test_the_facts_are_those_that_cuda_gives():
    asking = "p = torch.cuda.get_device_properties(0); print(json.dumps([p.name, p.major, p.minor, p.total_memory]))"
    name, major, minor, usable = json.loads(python(f"import json, torch; {asking}"))
    seen = nvidia_smi.observe()
    card = seen["gpus"][0]
    assert seen["problem"] is None
    assert (card["name"], card["compute_capability"], card["holders"]) == (name, major + minor / 10, [])
    # The driver keeps some for itself.
    assert 0 <= card["memory_mib"] - usable / 2**20 < 1024
    assert seen["driver_version"] in Path("/proc/driver/nvidia/version").read_text()
    asking = "v = ctypes.c_int(); ctypes.CDLL('libcuda.so.1').cuDriverGetVersion(ctypes.byref(v)); print(v.value)"
    cuda = int(python(f"import ctypes; {asking}"))
    assert seen["cuda_version"] == f"{cuda // 1000}.{cuda % 1000 // 10}"


def test_a_server_takes_the_gpu_hands_it_on_and_lets_go(local, model):
    port = free_port()
    local.playbook(serving(model, port))
    local.run("up")
    [first] = holders()
    local.run("health")
    local.run("drift")
    assert local.report("up").column("action") == ["none"]

    # Each of the two takes more than half, so the second starts only if the first has let go.
    for share in (0.6, 0.7):
        size = f"int(torch.cuda.mem_get_info()[1] * {share})"
        filling = f"import torch; held = torch.empty({size}, dtype=torch.uint8, device=0)"
        local.playbook(serving(model, port, before=filling))
        local.run("up")
    [second] = holders()
    assert second != first

    local.playbook(serving(model, port, device="cpu"))
    fallen = local.report("up", status=1)
    assert (fallen.codes, fallen.column("result")) == (["cpu-fallback"], ["rolled_back"])

    local.playbook(serving(model, port, before="import torch; torch.empty(1 << 40, dtype=torch.uint8, device=0)"))
    [finding] = [one for one in local.report("up", status=1).json["findings"] if one["severity"] == "error"]
    assert "GPU" in finding["message"]
    assert any("CUDA out of memory" in line for line in finding["log"])

    [restored] = holders()
    os.kill(restored, signal.SIGSTOP)
    try:
        assert local.report("health", "--timeout", "3", status=1).column("state") == ["down"]
    finally:
        os.kill(restored, signal.SIGCONT)
    local.run("down", "--yes")
    assert holders() == set()


def test_a_gpu_that_another_process_uses_is_passed_over(local, model):
    count = len(nvidia_smi.observe()["gpus"])
    holding = (
        f"import torch; held = [torch.ones(1, device=n) for n in range({count})]; print('held', flush=True); input()"
    )
    local.playbook(serving(model, free_port()))
    with subprocess.Popen([sys.executable, "-c", holding], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        read_until(other.stdout, "held")
        refused = local.run("plan", status=1)
        other.communicate(b"\n", timeout=60)
    assert f"process {other.pid}" in " ".join(refused.output.split())


def test_two_services_share_a_card(local, model):
    local.playbook(*(serving(model, free_port(), name=name, gpu_share=0.4) for name in ("one", "two")))
    assert local.report("up").column("gpus") == [[0], [0]]
    assert len(holders()) == 2
    assert local.report("health").column("state") == ["healthy", "healthy"]
    local.run("down", "--yes")
