"""Real hosts for integration tests: sshd, systemd, Docker and registries, in namespaces with no route out."""

from tests.lab.host import Host
from tests.lab.host_files import MODEL_PATH
from tests.lab.lab import Lab
from tests.lab.machine import why_unavailable
from tests.lab.rootfs import ADMIN_PASSWORD

__all__ = ["ADMIN_PASSWORD", "MODEL_PATH", "Host", "Lab", "why_unavailable"]
