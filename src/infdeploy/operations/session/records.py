"""Reads the hosts' histories, and the releases that they have kept."""

from __future__ import annotations

from dataclasses import dataclass, field

from infdeploy.hostside import calls
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.planning.facts.ownership import is_own_namespace
from infdeploy.planning.release import Release
from infdeploy.planning.rollout.rollback import Entry
from infdeploy.planning.steps import Step
from infdeploy.ssh.errors import HostFailure


@dataclass
class Records:
    """Holds the hosts' history entries and their kept releases."""

    entries: list[Entry] = field(default_factory=list)
    # By host, replica and release.
    kept: dict[tuple[str, str, str], Release] = field(default_factory=dict)

    def of(self, step: Step) -> list[Entry]:
        return [entry for entry in self.entries if (entry.host, entry.name) == (step.host, step.name)]


def read_records(session: Session) -> Records:
    def read(host: str) -> None:
        try:
            reply = session.call(host, "", calls.history)
        except HostFailure as failure:
            session.findings.extend([failure.at(host)])
            return
        own = (entry for entry in reply["entries"] if is_own_namespace(session.project.hosts[host], entry["namespace"]))
        records.entries += [Entry.from_json(host, entry) for entry in own]
        records.kept |= {(host, one["name"], one["id"]): Release.from_json(one) for one in reply["kept"]}

    records = Records()
    in_parallel(read, list(session.facts), session.fleet.forks)
    return records
