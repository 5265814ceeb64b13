"""Debian's Prometheus and promtool, as a layer over the root file system."""

import tempfile
from pathlib import Path

from tests.harness.lab import cache
from tests.harness.lab.commands import run
from tests.harness.lab.layers import rootfs

PROGRAMS = ("usr/bin/prometheus", "usr/bin/promtool")


def build():
    return cache.built("prometheus", [rootfs.SUITE, rootfs.MIRROR, PROGRAMS], _extract)


def _extract(layer):
    """Only unpacks the package: installing it would start a server that listens on every address."""
    with tempfile.TemporaryDirectory(dir=layer) as unpacked:
        options = ["--variant=extract", "--include=prometheus"]
        run("unshare", "--mount", "mmdebstrap", *options, rootfs.SUITE, unpacked, rootfs.MIRROR, timeout=900)
        for program in PROGRAMS:
            (layer / program).parent.mkdir(parents=True, exist_ok=True)
            Path(unpacked, program).rename(layer / program)
