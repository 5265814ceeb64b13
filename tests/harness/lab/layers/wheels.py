"""Python packages for hosts, which reach no index. They are a layer over the root file system."""

import sys

from tests.harness.lab import cache
from tests.harness.lab.commands import run

PATH = "/opt/wheels"
RAY = "ray[serve]==2.61.0"
# Something that Ray does not bring, for an application to require.
EXTRA = "tomli-w"
ROUTER = "sglang-router==0.3.2"
HOSTS_PYTHON = "3.11"


def build():
    def download(layer):
        options = [f"--python-version={HOSTS_PYTHON}", "--only-binary=:all:", f"--dest={layer}{PATH}"]
        run(sys.executable, "-m", "pip", "download", "--quiet", *options, RAY, EXTRA, ROUTER, timeout=900)

    return cache.built("wheels", [PATH, RAY, EXTRA, ROUTER, HOSTS_PYTHON], download)
