"""Reads `inference.yaml`, which gives the hardware for a Ray Serve application beside it in `scripts/`."""

from __future__ import annotations

from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from infdeploy.documents.schema import check
from infdeploy.documents.text import quoted
from infdeploy.documents.tree import Items, Table
from infdeploy.findings import BadInput, Finding, Findings, Origin, did_you_mean, display_path
from infdeploy.formats.serve_module import PARALLEL_SIZES, ServeModule, read_serve_module
from infdeploy.formats.template import Capacity, Overrides, Requirements, Template

_MODES = ("data_parallel", "tensor_parallel", "pipeline_parallel")
_FROM_THE_IMAGE = ("ray", "vllm")


def read_inference_yaml(document: Table, overrides: Overrides, findings: Findings) -> Template | None:
    if "engine" not in document:
        message = "with no `engine` this file is for the custom /predict contract, which infdeploy does not serve"
        fix = "add `engine: vllm_openai` if its module builds an OpenAI application, or write a custom JSON template"
        findings.error("predict-contract", message, fix, document.origin)
        return None
    _check_packages(document.get("requirements"), findings)
    fields: Table | None = check(document, "inference-yaml", findings, origin=document.origin)
    if fields is None:
        return None
    cluster, model, declared = fields["cluster"], fields["model"], fields.get("vllm") or Table(fields.origin)
    tensor, pipeline = (declared.get(key, 1) for key in PARALLEL_SIZES)
    _check_cluster(cluster, tensor, pipeline, findings)
    for key in model.keys() & {"class_name", "init_args"}:
        findings.warn("unused-field", f"model.{key} is ignored with vllm_openai", "remove it", model.origin_of(key))
    if overrides.model or overrides.args:
        message = "`model` and `args` do not apply to an inference.yaml"
        findings.error("conflicting-keys", message, "set them in its module's LLMConfig", fields.origin)
    scripts = (fields.origin.file.parent if fields.origin.file else Path()) / "scripts"
    if module := _read_module(scripts, model["module"], model.origin_of("module"), findings):
        _check_sync(module, declared, findings)
    gpus = cluster.get("gpus_per_worker", 1)
    message, fix = f"there is no {display_path(scripts)} to ship", "keep the file beside its scripts/ folder"
    return Template(
        origin=fields.origin,
        format="inference-yaml",
        engine="ray-serve",
        engine_origin=fields.origin_of("engine"),
        model=f"{model['module']}:app",
        title=module.model if module and module.model else "",
        gpus=gpus,
        # One cluster. The module says how many copies of the model Serve spreads over it.
        replicas=1,
        nodes=cluster["num_workers"],
        files=(("scripts", scripts.absolute(), model.origin_of("module")),) if module else (),
        packages=tuple(fields.get("requirements") or ()),
        capacity=Capacity(max_concurrent=cluster.get("max_ongoing_requests")),
        requirements=Requirements(
            gpus=gpus,
            free_gpu_memory_gb=cluster.get("min_vram_gb_per_worker", 8),
            compute_capability=cluster.get("min_compute_capability"),
            driver_version=cluster.get("min_driver_version", "").strip(">= +") or None,
            nvlink=cluster.get("require_nvlink", False),
            cpus=cluster.get("cpus_per_worker", 8),
            ram_gb=cluster.get("min_host_ram_gb_per_worker"),
            disk_gb=cluster.get("min_disk_gb_per_worker"),
            repositories=(module.model,) if module and module.model else (),
        ),
        blockers=(Finding("error", "not-launchable", message, fix, fields.origin_of("model")),) if not module else (),
    )


def _check_packages(packages: object, findings: Findings) -> None:
    if not isinstance(packages, Items):
        return
    for index, text in enumerate(map(str, packages)):
        origin = packages.origin_of(index)
        try:
            name = canonicalize_name(Requirement(text).name)
        except InvalidRequirement:
            fix = "write NAME, NAME==VERSION or NAME @ URL"
            findings.error("bad-requirement", f"{quoted(text)} is no Python requirement", fix, origin)
            continue
        if name in _FROM_THE_IMAGE:
            message = f"`requirements` names {name}, which comes with the image as one tested set"
            findings.error("bad-requirement", message, "remove that line", origin)


def _check_cluster(cluster: Table, tensor: int, pipeline: int, findings: Findings) -> None:
    gpus, workers = cluster.get("gpus_per_worker", 1), cluster["num_workers"]
    if gpus < tensor:
        message = f"gpus_per_worker is {gpus}, and tensor_parallel_size needs {tensor} on one worker"
        findings.error("too-few-gpus", message, f"raise it to {tensor}", cluster.origin_of("gpus_per_worker"))
    if workers % pipeline:
        message = f"num_workers is {workers}, and each replica takes {pipeline}, its pipeline_parallel_size"
        findings.error("uneven-workers", message, f"make it a multiple of {pipeline}", cluster.origin_of("num_workers"))
    if cluster.get("mode", _MODES[0]).lower() not in _MODES:
        message = f"unknown mode {quoted(cluster['mode'])}, which is only a label"
        findings.warn("unknown-value", message, did_you_mean(cluster["mode"], _MODES), cluster.origin_of("mode"))


def _read_module(scripts: Path, name: str, origin: Origin, findings: Findings) -> ServeModule | None:
    stem = scripts.joinpath(*name.split("."))
    if not scripts.is_dir():
        message = f"there is no folder {display_path(scripts)}, so {name} is not checked"
        findings.warn("no-module", message, "keep the file beside its scripts/ folder", origin)
        return None
    path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    if not path.is_file():
        fix = did_you_mean(name, [near.stem for near in scripts.glob("*.py")], "add it, or correct model.module")
        findings.error("no-module", f"there is no {display_path(path)}", fix, origin)
        return None
    try:
        return read_serve_module(path, findings)
    except BadInput as error:
        findings.extend(error.findings)
        return None


def _check_sync(module: ServeModule, declared: Table, findings: Findings) -> None:
    """Checks the file's parallel sizes against its module's.

    A module may hold small models beside its main one; the file mirrors the largest.
    """
    for key in PARALLEL_SIZES:
        sizes, wanted = module.sizes[key], declared.get(key, 1)
        known = [size for size in sizes if size.value is not None]
        largest = max(known, key=lambda size: size.value or 0, default=None)
        is_certain = len(known) == len(sizes)
        if largest and largest.value != wanted and (is_certain or (largest.value or 0) > wanted):
            message = f"vllm.{key} is {wanted}, and the module's engine_kwargs has {largest.value}, at {largest.origin}"
            findings.error("out-of-sync", message, "make them equal", declared.origin_of(key))
        elif not largest or largest.value != wanted:
            message = f"cannot tell the module's {key} without running it, so it is not held against {wanted}"
            origin = next(size.origin for size in sizes if size.value is None)
            findings.warn("sync-unchecked", message, "write it as a plain number in engine_kwargs", origin)
