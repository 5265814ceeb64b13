"""Checks that a host can run a service, from its facts and before anything on it is changed."""

from __future__ import annotations

from infdeploy.findings import Findings
from infdeploy.hostside.shared.layout import SERVICE_ACCOUNT
from infdeploy.planning.facts.host import HostFacts, program_query
from infdeploy.planning.placement.gpus import HostPlacement
from infdeploy.planning.placement.requirements import SOLD_SIZE_TOLERANCE, host_objection
from infdeploy.project.model.host import Host
from infdeploy.project.model.service import Service

_MOST_SHARED = 0.95
_DOCKER_VARIANTS = {
    "podman": "Podman in Docker's place, which infdeploy is not tested with",
    "rootless": "rootless Docker, which belongs to one login, while units and stacks use the system's engine",
    "snap": "Docker from a snap, whose confinement may hide infdeploy's folders from it",
}
_USUAL_DOCKER = "install Docker Engine from Docker's or the distribution's packages, or set `install` or `executable`"


def check_declared_gpus(host: Host, facts: HostFacts, findings: Findings) -> None:
    # A driver that is out of order is reported for the replicas that it concerns.
    if (mismatch := gpu_mismatch(host, facts)) and not (facts.gpu_problem and facts.replicas):
        message = f"{host.name} should have GPUs of {mismatch[0]}, but {mismatch[1]}"
        findings.error("wrong-gpus", message, "repair the host, or correct infdeploy_gpus", host.origin)


def gpu_mismatch(host: Host, facts: HostFacts) -> tuple[str, str] | None:
    """Returns the GPUs that the inventory declares and those that the host has, in words, if they differ."""
    declared, found = host.gpus, facts.gpus
    if declared is None or found is None:
        return None
    least_mib = (declared.memory_gb or 0) * 1024 * SOLD_SIZE_TOLERANCE
    if (
        (len(found) != declared.count if declared.count is not None else not found)
        or (declared.type and not all(gpu.is_a(declared.type) for gpu in found))
        or any(gpu.memory_mib is not None and gpu.memory_mib < least_mib for gpu in found)
    ):
        wanted = ", ".join(f"{key} {value}" for key, value in vars(declared).items() if value is not None)
        has = (
            f"it has {len(found)} x {found[0].name} with {found[0].memory_mib or 0:.0f} MiB" if found else "it has none"
        )
        return wanted, facts.gpu_problem or has
    return None


def check_host_can_run(host: Host, facts: HostFacts, service: Service, findings: Findings) -> None:
    def refuse(code: str, problem: str, fix: str, key: str = "runtime") -> None:
        findings.error(code, f"{host.name} cannot run {service.name}: {problem}", fix, service.origin_of(key))

    if service.runtime == "systemd" and not facts.systemd:
        refuse("no-systemd", "it does not run systemd", "set its infdeploy_runtime to compose or supervisor")
    if service.runtime != "supervisor" and not facts.privileged:
        refuse("needs-root", f"{service.runtime} needs root", "allow sudo with `ansible_become`, or use supervisor")
    query = program_query(service)
    variant = _DOCKER_VARIANTS.get(facts.docker.variant or "") if service.image else None
    if variant and not facts.docker.problem:
        findings.warn("docker-variant", f"{host.name} has {variant}", _USUAL_DOCKER, service.origin_of("image"))
    _warn_of_selinux(host, facts, service, findings)
    if variant and facts.docker.problem:
        refuse("no-docker", f"{facts.docker.problem}; it has {variant}", _USUAL_DOCKER)
    elif service.image and facts.docker.problem:
        refuse("no-docker", facts.docker.problem, "install and start Docker, or set `install` or `executable`")
    elif service.image and service.gpu_count and not facts.docker.gpu_access:
        refuse("no-container-gpus", "its Docker cannot hand out GPUs", "install the NVIDIA Container Toolkit")
    elif query and not facts.programs.get(query):
        fix = "give its full path as `executable`, or have `install` provide it"
        refuse("no-program", f"{query[0]} is not on its PATH", fix, "executable")
    if service.user and not facts.privileged and service.user != facts.login_user:
        refuse("needs-root", f'only root can run it as "{service.user}"', "set `ansible_become: true`", "user")
    elif service.user and not facts.accounts.get(service.user) and (service.image or service.user != SERVICE_ACCOUNT):
        refuse("no-account", f'it has no account "{service.user}"', "create it, or change `user`", "user")
    if service.runtime == "systemd" and service.user == facts.login_user != "root":
        message = f"{service.name} runs as the login user, whose shared memory logind may delete at logout"
        findings.warn("login-user", message, "remove `user` to use a system account", service.origin_of("user"))


def _warn_of_selinux(host: Host, facts: HostFacts, service: Service, findings: Findings) -> None:
    """Warns of a program in a folder from which SELinux's stock policy lets systemd run nothing."""
    if not facts.machine.enforces_selinux or service.runtime != "systemd" or service.image:
        return
    program = service.command.words[0]
    if service.install or program.startswith(("./", "~/", "/home/", "/root/", "/var/", f"{facts.root}/")):
        message = f"{host.name} enforces SELinux, which may keep systemd from running the program of {service.name}"
        fix = "if it fails with 203/EXEC, label its folder bin_t with `semanage fcontext`, or use an image"
        findings.warn("selinux", message, fix, service.origin_of("executable"))


def check_host_can_start(host: Host, facts: HostFacts, service: Service, findings: Findings) -> None:
    """Refuses to stop a replica on a host where neither release could start again, as with a broken driver."""
    if objection := host_objection(facts, service, is_staged=True):
        message = f"{host.name} could not start {service.name} again: {objection}"
        findings.error("host-unfit", message, "repair the host, or set its infdeploy_state: maintenance", host.origin)


def warn_of_gpus(placement: HostPlacement, findings: Findings) -> None:
    host, facts = placement.host, placement.facts
    if facts.gpu_problem and placement.placed:
        message = f"{host.name}: {facts.gpu_problem}"
        findings.warn("gpu-problem", message, "running servers go on, but none can start there", host.origin)
    for index, shares in placement.placed.items():
        if len(shares) > 1 and round(sum(shares.values()), 6) > _MOST_SHARED:
            message = f"{host.name}: the shares of GPU {index} leave no room for each process's CUDA context"
            findings.warn("tight-shares", message, f"let them sum to {_MOST_SHARED} at most", host.origin)


def warn_of_reload(host: Host, facts: HostFacts, findings: Findings) -> None:
    """Warns that changing a unit, which reloads systemd, may take the GPUs from the host's other containers."""
    others = any(one.running and one.release and one.release.image and one.release.gpus for one in facts.replicas)
    if others and len(facts.replicas) > 1 and facts.docker.gpu_access == "hook" and facts.docker.systemd_cgroups:
        message = f"{host.name}: changing a unit reloads systemd, which can take the GPUs from running containers"
        findings.warn("reload-risk", message, "have Docker use CDI, or use the compose runtime", host.origin)
