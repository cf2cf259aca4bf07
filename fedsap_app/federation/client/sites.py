"""Whether a node is a real site or a simulated one."""

from fedsap_app.federation.client.owner import NodeConfig
from fedsap_app.federation.client.real_site import RealSite
from fedsap_app.federation.client.simulated_site import SimulatedSite

AnySite = RealSite | SimulatedSite


def kind_of(node: NodeConfig) -> type[AnySite]:
    is_real = "partition-id" not in node or node.keys() & {"site", "data-path", "state"}
    return RealSite if is_real else SimulatedSite
