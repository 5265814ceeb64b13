"""Everything that is built once and shared by all labs."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.harness.lab import cache, images, machine, model
from tests.harness.lab.layers import programs, prometheus, rootfs, wheels


@dataclass(frozen=True)
class Parts:
    root: Path
    host_layers: tuple[Path, ...]
    images: dict[str, Path]


def prepare():
    with cache.locked("prepare", timeout=1800), cache.readable_by_all(), ThreadPoolExecutor() as pool:
        machine.install_missing_packages()
        bootstrap = pool.submit(rootfs.build)
        ray = pool.submit(wheels.build)
        weights = model.build()
        compose = programs.build_compose()
        llama = programs.build_llama_server(weights / model.GGUF)
        root = bootstrap.result()
        return Parts(
            root=root,
            host_layers=(llama, compose, weights, ray.result(), prometheus.build(), root),
            images={
                "llama-server": images.build_llama_server(root, llama),
                "standin": images.build_standin(root),
                "haproxy": images.build_haproxy(root),
            },
        )
