"""Works out how a host reaches the other nodes of a replica."""

from __future__ import annotations

import contextlib
import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Network:
    """Holds a host's address, interfaces and routes."""

    # Where its peers reach it. None if its name stands for no address of its own, as behind NAT.
    address: str | None = None
    # The interface of each of its addresses, and of each network that it has a route to.
    interfaces: Mapping[str, str] = field(default_factory=dict)
    routes: Sequence[Sequence[str]] = ()
    infiniband: bool = False
    is_assumed: bool = False

    def interface_to(self, peer: str) -> str | None:
        """Picks the interface that leads to a peer.

        The default route comes last: a VPN keeps its own routes in another table.
        """
        matching = []
        with contextlib.suppress(ValueError):
            target = ipaddress.ip_address(peer)
            networks = ((ipaddress.ip_network(network, strict=False), name) for network, name in self.routes)
            matching = [(network.prefixlen, name) for network, name in networks if target in network]
        length, name = max(matching, key=lambda route: route[0], default=(0, None))
        own = self.interfaces.get(self.address or "")
        return name if length or (name and own in (None, "lo")) else own

    def socket_variables(self, peers: Sequence[str]) -> dict[str, str]:
        """Returns the variables that tell NCCL and Gloo which interface to use.

        Left to themselves, NCCL takes the first interface and Gloo the host name's, which is often loopback.
        """
        names = list(dict.fromkeys(filter(None, map(self.interface_to, peers))))
        if not names:
            return {}
        # NCCL takes a name as a prefix, unless the list begins with "=".
        is_prefix = any(other.startswith(tuple(names)) for other in set(self.interfaces.values()) - set(names))
        listed = ",".join(names)
        return {"NCCL_SOCKET_IFNAME": f"={listed}" if is_prefix else listed, "GLOO_SOCKET_IFNAME": names[0]}
