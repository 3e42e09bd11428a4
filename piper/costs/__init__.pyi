from .base import Costs as Costs
from .cluster import Cluster as Cluster
from .cluster import Connection as Connection
from .cluster import Device as Device
from .fixed import Fixed as Fixed
from .measured import Measured as Measured
from .replay import Replay as Replay
from .roofline import Roofline as Roofline
