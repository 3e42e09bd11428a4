"""How long things take. Costs guide `compile` and drive `simulate`."""

from piper.costs.base import Costs
from piper.costs.cluster import Cluster, Connection, Device
from piper.costs.fixed import Fixed
from piper.costs.measured import Measured
from piper.costs.roofline import Roofline
from piper.timelines.replay import Replay

__all__ = ["Cluster", "Connection", "Costs", "Device", "Fixed", "Measured", "Replay", "Roofline"]
