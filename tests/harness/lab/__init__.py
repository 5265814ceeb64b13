"""Real hosts for integration tests: sshd, systemd, Docker and registries, in namespaces with no route out."""

from tests.harness.lab.host import Host
from tests.harness.lab.host_files import MODEL_PATH
from tests.harness.lab.lab import Lab
from tests.harness.lab.layers.rootfs import ADMIN_PASSWORD
from tests.harness.lab.machine import why_unavailable

__all__ = ["ADMIN_PASSWORD", "MODEL_PATH", "Host", "Lab", "why_unavailable"]
