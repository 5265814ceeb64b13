"""The Debian root file system that every host boots an overlay of."""

from tests.harness.lab import cache
from tests.harness.lab.commands import SYSTEM_PATH, run

ADMIN_PASSWORD = "lab-admin-password"

SUITE = "bookworm"
MIRROR = "http://deb.debian.org/debian"
PACKAGES = [
    "ca-certificates",
    "curl",
    "dbus",
    "docker-registry",
    "docker.io",
    "fish",
    "haproxy",
    "iproute2",
    "iptables",
    "openssh-server",
    "procps",
    "python3",
    "python3-venv",
    "sudo",
    "systemd",
    "systemd-sysv",
    "tcsh",
    "tini",
    "zsh",
]
SETUP = f"""
# sshd refuses even a key when the password field is "!".
usermod --password '*' root
for login in deploy admin plain; do
    useradd --create-home --shell /bin/bash --password '*' --no-user-group $login
done
echo 'admin:{ADMIN_PASSWORD}' | chpasswd
printf '%s\\n' 'deploy ALL=(ALL:ALL) NOPASSWD: ALL' 'admin ALL=(ALL:ALL) ALL' >/etc/sudoers.d/lab
chmod 440 /etc/sudoers.d/lab

# Small kernels often lack nftables.
update-alternatives --set iptables /usr/sbin/iptables-legacy
update-alternatives --set ip6tables /usr/sbin/ip6tables-legacy

systemctl disable docker-registry haproxy e2scrub_reap
systemctl mask console-getty
rm -f /etc/systemd/system/timers.target.wants/* /etc/ssh/ssh_host_* /var/lib/dbus/machine-id
: >/etc/resolv.conf
"""


def build():
    return cache.built("rootfs", [SUITE, MIRROR, PACKAGES, SETUP], _bootstrap)


def run_inside(root, *argv, **options):
    return run("chroot", root, *argv, env={"PATH": SYSTEM_PATH}, **options)


def _bootstrap(root):
    # Its own mount namespace, so that an interrupted build leaves nothing mounted.
    options = ["--variant=minbase", f"--include={','.join(PACKAGES)}"]
    run("unshare", "--mount", "mmdebstrap", *options, SUITE, root, MIRROR, timeout=1500)
    run_inside(root, "sh", "-ec", SETUP)
