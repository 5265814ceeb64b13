"""Lists the kinds of edit that the simulation rolls out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from infdeploy.operations.restart import restart
from infdeploy.operations.rollback import rollback
from infdeploy.operations.up import up
from tests.harness.project import service


@dataclass(frozen=True)
class Files:
    services: Sequence[dict]
    # By host.
    variables: Mapping[str, dict] = field(default_factory=dict)


@dataclass(frozen=True)
class Edit:
    # What was deployed, oldest first, and the files that the operation and every later `up` read.
    earlier: Sequence[Files]
    files: Files
    # For each service, the version of each replica that serves once the fleet matches the files.
    serving: Mapping[str, str]
    operation: Callable = up
    # The host on which version 2 cannot load until the faults have ended.
    crashes_on: str | None = None
    announces_downtime: bool = False


def chat(version, hosts="gpu1,gpu2", **keys):
    return service(**{"hosts": hosts, "gpus": 1, "env": {"VERSION": str(version)}, **keys})


def files(*services, **variables):
    return Files(services, variables)


def _new_release(serving, crashes_on=None, **keys):
    return Edit([files(chat(1, **keys))], files(chat(2, **keys)), {"chat": serving}, crashes_on=crashes_on)


_ALL = "gpu1,gpu2,gpu3"
_ABSENT, _MAINTENANCE = {"infdeploy_state": "absent"}, {"infdeploy_state": "maintenance"}
_CODE = {"name": "code", "port": 8100, "gpus": 2}

EDITS = {
    "new release": _new_release("22"),
    "new release, serial [1, 2]": _new_release("2222", replicas=4, rollout={"serial": [1, 2]}),
    "new release, all at once": _new_release("222", hosts=_ALL, rollout={"serial": 0}),
    "failing release": _new_release("22", crashes_on="gpu2"),
    "failing release, in a batch": _new_release("222", crashes_on="gpu3", hosts=_ALL, rollout={"serial": [1, 2]}),
    "scale up": Edit([files(chat(1, replicas=2))], files(chat(1, replicas=3)), {"chat": "111"}),
    "scale down": Edit([files(chat(1, replicas=3))], files(chat(1, replicas=1)), {"chat": "1"}),
    "change of port": Edit([files(chat(1))], files(chat(2, port=8200)), {"chat": "22"}),
    "move": Edit([files(chat(1, replicas=1))], files(chat(2, replicas=1), gpu1=_ABSENT), {"chat": "2"}),
    "displacement": Edit(
        [files(chat(1, gpus=2))],
        files(chat(1, "gpu1", gpus=2), chat(1, "gpu2", **_CODE)),
        {"chat": "1", "code": "1"},
    ),
    "restart": Edit([files(chat(1))], files(chat(1)), {"chat": "11"}, restart),
    "rollback": Edit([files(chat(1)), files(chat(2))], files(chat(1)), {"chat": "11"}, rollback),
    "maintenance": Edit([files(chat(1))], files(chat(1), gpu2=_MAINTENANCE), {"chat": "1"}),
    "only replica": Edit([files(chat(1, "gpu1"))], files(chat(2, "gpu1")), {"chat": "2"}, announces_downtime=True),
    "two nodes": _new_release("22", nodes=2, replicas=2),
    "two nodes, failing": _new_release("22", crashes_on="gpu4", nodes=2, hosts="gpu1,gpu2,gpu3,gpu4"),
}
