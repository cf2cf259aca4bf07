"""The two kinds of site, which hold all that a client does differently for real and in simulation.

The server's side of the same difference is `runs/mode.py`.
"""

from fedsap_app.client.owner import NodeConfig
from fedsap_app.client.real_site import RealSite
from fedsap_app.client.simulated_site import SimulatedSite

AnySite = RealSite | SimulatedSite


def kind_of(node: NodeConfig) -> type[AnySite]:
    is_real = "partition-id" not in node or any(
        key in node for key in ("site", "data-path", "state")
    )
    return RealSite if is_real else SimulatedSite
