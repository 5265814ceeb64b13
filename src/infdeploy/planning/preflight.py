"""What a host's facts say against a service, before anything on it is changed."""

from __future__ import annotations

from infdeploy.findings import Findings
from infdeploy.hostside.layout import SERVICE_ACCOUNT
from infdeploy.planning.facts import HostFacts, program_query
from infdeploy.project.model import Host, Service

# Marketing sizes mislead: a "48 GB" L40S has 45 GiB.
_MEMORY_TOLERANCE = 0.9


def check_declared_gpus(host: Host, facts: HostFacts, findings: Findings) -> None:
    declared, found = host.gpus, facts.gpus
    if declared is None or found is None:
        return
    least_mib = (declared.memory_gb or 0) * 1024 * _MEMORY_TOLERANCE
    if (
        (len(found) != declared.count if declared.count is not None else not found)
        or (declared.type and not all(gpu.is_a(declared.type) for gpu in found))
        or any(gpu.memory_mib is not None and gpu.memory_mib < least_mib for gpu in found)
    ):
        wanted = ", ".join(f"{key} {value}" for key, value in vars(declared).items() if value is not None)
        has = f"it has {len(found)} x {found[0].name} with {found[0].memory_mib} MiB" if found else "it has none"
        message = f"{host.name} should have GPUs of {wanted}, but {facts.gpu_problem or has}"
        findings.error("wrong-gpus", message, "repair the host, or correct infdeploy_gpus", host.origin)


def check_host_can_run(host: Host, facts: HostFacts, service: Service, findings: Findings) -> None:
    def refuse(code: str, problem: str, fix: str, key: str = "runtime") -> None:
        findings.error(code, f"{host.name} cannot run {service.name}: {problem}", fix, service.origin_of(key))

    if service.runtime == "systemd" and not facts.systemd:
        refuse("no-systemd", "it does not run systemd", "set its infdeploy_runtime to compose or supervisor")
    if service.runtime != "supervisor" and not facts.privileged:
        refuse("needs-root", f"{service.runtime} needs root", "allow sudo with `ansible_become`, or use supervisor")
    query = program_query(service)
    if service.image and facts.docker.problem:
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


def warn_of_reload(host: Host, facts: HostFacts, findings: Findings) -> None:
    """For a host where a unit is about to change."""
    others = any(one.running and one.release and one.release.image and one.release.gpus for one in facts.replicas)
    if others and len(facts.replicas) > 1 and facts.docker.gpu_access == "hook" and facts.docker.systemd_cgroups:
        message = f"{host.name}: changing a unit reloads systemd, which can take the GPUs from running containers"
        findings.warn("reload-risk", message, "have Docker use CDI, or use the compose runtime", host.origin)
