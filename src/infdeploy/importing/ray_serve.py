"""Imports a Ray Serve application. Its module holds the engine's settings, so it is copied beside an inference.yaml."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence

from infdeploy.hostside.shared.likely_secrets import is_secret_name
from infdeploy.hostside.shared.server_commands import Command, is_python, option
from infdeploy.importing.launch import Launch
from infdeploy.importing.secret_values import holds_secret, traced
from infdeploy.importing.sources import Sources

RAY_SERVE = "ray-serve"
_APPLICATION = re.compile(r"([A-Za-z_]\w*):app", re.ASCII)


def recognise_application(argv: Sequence[str]) -> Command | None:
    """Recognises `serve run`, and the launcher that infdeploy's own units have."""
    is_serve = posixpath.basename(argv[0]) == "serve" and tuple(argv[1:2]) == ("run",)
    is_ours = is_python(argv[0]) and option(argv, "--head") and option(argv, "--nodes")
    return Command(RAY_SERVE, 8000, 0, 2) if (is_serve or is_ours) and any(map(_APPLICATION.fullmatch, argv)) else None


def application_files(launch: Launch, sources: Sources) -> dict[str, str] | None:
    """Returns the template's files by path, or None if the application's module is not at hand or holds a secret."""
    module = next(found[1] for found in map(_APPLICATION.fullmatch, launch.argv) if found)
    # The launcher of infdeploy's own units imports the module from the template's scripts.
    folder = option(launch.argv, "--app-dir") or ("scripts" if is_python(launch.argv[0]) else ".")
    file = sources.find(f"{folder}/{module}.py", launch)
    code = sources.read(file) if file else ""
    assigned = re.findall(r"""(\w+)["']?\s*[=:]\s*["'][^"']""", code)
    if not code or holds_secret(code, traced(launch.variables)) or any(map(is_secret_name, assigned)):
        return None
    tensor, pipeline = (
        max(map(int, re.findall(rf"{kind}_parallel_size\W+([0-9]{{1,3}})\b", code)), default=1)
        for kind in ("tensor", "pipeline")
    )
    text = f"engine: vllm_openai\nmodel:\n  module: {module}\n"
    text += f"vllm:\n  tensor_parallel_size: {tensor}\n  pipeline_parallel_size: {pipeline}\n"
    nodes = re.sub("[^0-9]", "", option(launch.argv, "--nodes") or "") or pipeline
    text += f"cluster:\n  num_workers: {nodes}\n  gpus_per_worker: {tensor}\n  device: gpu\n"
    return {"inference.yaml": text, f"scripts/{module}.py": code}
