"""Programs that Debian lacks, from conda-forge. Each is a layer over the root file system."""

import asyncio
import contextlib
import re
import shutil
import tempfile
from pathlib import Path

from tests.harness.lab import cache
from tests.harness.lab.commands import SYSTEM_PATH, run

COMPOSE = "docker-compose >=2"
LLAMA = "llama.cpp ==9222 cpu*"


def build_compose():
    def build(layer):
        with _installed(COMPOSE, layer) as prefix:
            _copy(prefix / "bin/docker-compose", layer / "usr/local/lib/docker/cli-plugins")

    return cache.built("compose", Path(__file__).read_text(), build)


def build_llama_server(gguf):
    def build(layer):
        with _installed(LLAMA, layer) as prefix:
            _copy(prefix / "bin/llama-server", layer / "opt/llama/bin")
            for library in _libraries_in_use(prefix, gguf):
                _copy(library, layer / "opt/llama/lib")
        (layer / "usr/local/bin").mkdir(parents=True)
        (layer / "usr/local/bin/llama-server").symlink_to("/opt/llama/bin/llama-server")

    return cache.built("llama-server", [Path(__file__).read_text(), _processor()], build)


@contextlib.contextmanager
def _installed(spec, parent):
    import rattler

    async def install(work):
        gateway = rattler.Gateway(cache_dir=work / "index")
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [spec], gateway=gateway, virtual_packages=machine)
        await rattler.install(records, work / "prefix", cache_dir=work / "packages", show_progress=False)

    with tempfile.TemporaryDirectory(dir=parent) as work:
        asyncio.run(asyncio.wait_for(install(Path(work)), timeout=900))
        yield Path(work) / "prefix"


def _libraries_in_use(prefix, gguf):
    """Most of the package is math kernels for other processors, chosen at run time, so watch a real run."""
    env = {"PATH": SYSTEM_PATH, "LD_DEBUG": "files"}
    # Only a prompt of 32 tokens or more reaches those kernels.
    inference = [prefix / "bin/llama-bench", "-m", gguf, "-p", "64", "-n", "1", "-r", "1"]
    names = set()
    for argv in ([prefix / "bin/llama-server", "--version"], inference):
        trace = run("unshare", "--net", *argv, env=env, timeout=300).stderr
        names.update(Path(name).name for name in re.findall(r"file=(\S+) .*generating link map", trace))
    return [prefix / "lib" / name for name in names if (prefix / "lib" / name).exists()]


def _processor():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return sorted({line for line in lines if line.startswith(("model name", "flags", "Features"))})


def _copy(file, folder):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, folder / file.name)
    (folder / file.name).chmod(0o755)
