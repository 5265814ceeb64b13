"""Installs enough of an engine's official wheel to load its argument parser on a machine with no GPU."""

import email
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

TORCH = "torch==2.13.0"
PIP_TIMEOUT = 1200
# Packages that drive a GPU, or are large and never imported on the way to the parser.
LEFT_OUT = (
    *("torch", "nvidia", "cuda", "cupy", "flashinfer", "flash-attn", "nvtx", "nvshmem", "pynvvideo", "kernels"),
    *("sgl-", "sglang-", "tilelang", "tml-", "tokenspeed", "instanttensor", "fastsafetensors", "xformers"),
    *("datasets", "modelscope", "py-spy", "timm", "decord"),
)
LEFT_OUT_EXACTLY = ("outlines", "ray")
# Their own requirements would replace the torch above.
WITHOUT_REQUIREMENTS = ("compressed-tensors", "xgrammar")
IMPORTED_BUT_UNDECLARED = {"vllm": ["loguru", "orjson"], "sglang": ["dill", "loguru", "orjson", "triton"]}


def is_installed(engine: str, version: str) -> bool:
    return (_home(engine, version) / "complete").exists()


def _home(engine: str, version: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache.absolute() / "infdeploy-engines" / f"{engine}-{version}"


def environment_of(engine: str, version: str) -> Path:
    """The virtual environment that holds this version, built on first use."""
    home = _home(engine, version)
    if not is_installed(engine, version):
        print(f"installing the parser of {engine} {version} in {home}", file=sys.stderr)
        shutil.rmtree(home, ignore_errors=True)
        _install(engine, version, home)
        (home / "complete").touch()
    return home


def _install(engine: str, version: str, home: Path) -> None:
    def pip(*words: str | Path) -> None:
        command = [home / "bin/python", "-m", "pip", "--quiet", "--disable-pip-version-check", *words]
        subprocess.run(command, check=True, stdout=sys.stderr, timeout=PIP_TIMEOUT)

    subprocess.run([sys.executable, "-m", "venv", home], check=True, timeout=PIP_TIMEOUT)
    pip("download", "--no-deps", "--only-binary=:all:", "--dest", home, f"{engine}=={version}")
    (wheel,) = home.glob("*.whl")
    wanted = _requirements(wheel)
    alone = [text for name, text in wanted if name in WITHOUT_REQUIREMENTS]
    together = [text for name, text in wanted if name not in WITHOUT_REQUIREMENTS]
    pip("install", "--no-compile", TORCH, *IMPORTED_BUT_UNDECLARED[engine], *together)
    pip("install", "--no-compile", "--no-deps", wheel, *alone)
    wheel.unlink()


def _requirements(wheel: Path) -> list[tuple[str, str]]:
    with zipfile.ZipFile(wheel) as archive:
        (listing,) = (name for name in archive.namelist() if name.count("/") == 1 and name.endswith("/METADATA"))
        metadata = email.message_from_bytes(archive.read(listing))
    wanted = []
    for text in metadata.get_all("Requires-Dist", []):
        requirement = Requirement(text)
        name = canonicalize_name(requirement.name)
        applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if applies and not name.startswith(LEFT_OUT) and not name.endswith("-kernels") and name not in LEFT_OUT_EXACTLY:
            wanted.append((name, text))
    return wanted
