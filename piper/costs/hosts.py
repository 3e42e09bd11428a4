"""Which devices shared a host when costs were measured, and so which links cross the network."""

from collections.abc import Hashable, Sequence

from piper.costs.symmetry import Topology
from piper.ir.nodes import Devices


class Hosts(Topology):
    """The topology in which links differ only in whether they lie within a host.

    Devices beyond the measured ones are taken to be on further hosts, as large as the first.
    """

    def __init__(self, hosts: Sequence[Sequence[int]]) -> None:
        self._host_of = {device: host for host, devices in enumerate(hosts) for device in devices}
        self._size = len(hosts[0])

    def _host(self, device: int) -> Hashable:
        return self._host_of.get(device, ("further", device // self._size))

    def crosses(self, group: Devices) -> bool:
        """Whether these devices are on more than one host."""
        return len({self._host(device) for device in group}) > 1

    def roles(self, group: Devices) -> Sequence[Hashable]:
        return [self.crosses(group)] * len(group)
