"""Joins a gateway's release with its secrets, as its host takes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from infdeploy.hostside.shared.redaction import key_hash
from infdeploy.planning.facts.gateway import GatewayRelease
from infdeploy.project.model.gateway import Gateway
from infdeploy.project.secrets import SecretSource

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import GatewaySettings


def gateway_settings(gateway: Gateway, release: GatewayRelease, secrets: Mapping[SecretSource, str]) -> GatewaySettings:
    keys = [secrets[source] for source in gateway.api_keys]
    pem = pem_of(gateway.tls, secrets) or None
    hashes = {key.name: key_hash(secrets[key.secret]) for key in (gateway.door.keys if gateway.door else ())}
    return {"release": release.to_json(), "keys": keys, "pem": pem, "scripts": release.scripts, "key_hashes": hashes}


def pem_of(sources: Sequence[SecretSource], secrets: Mapping[SecretSource, str]) -> str:
    return "".join(f"{secrets[source]}\n" for source in sources)
