"""Sites as `deploy init` and `start.sh` leave them, behind a link that a test can watch."""

import json

from fedsap_app.deploy import folders
from fedsap_app.deploy.layout import read_site
from fedsap_app.results.folder import RunFolder
from tests.support import FROZEN, NAMES, FaultyGrid, site_node

DEFAULT = {"privacy.secure-sum": None, "data.classes": NAMES[:4]}
LDA = DEFAULT | FROZEN | {"method": "fedlda", "fedlda.trust": "auto", "rounds": 1, "alone": False}
NOISY = LDA | {"fedlda.trust": "pooled", "fedlda.shrinkage": 1, "privacy.epsilon": 8}
NOISY |= {"data.classes": NAMES[:5]}


def default_nodes(root, names):
    folders.init("localhost", list(names), root / "fed", 8443, 9093, [])
    own = {"records": "audit", "identity": "site.key", "peers": "peers"}
    return [
        site_node(
            root,
            name,
            policy=read_site(root / "fed/sites" / name).policy.model_dump_json(),
            **{key: str(root / "fed/sites" / name / place) for key, place in own.items()},
        )
        for name in names
    ]


def allowing(nodes, rules):
    return [node | {"policy": json.dumps(rules)} for node in nodes]


def serve(nodes, out, overrides=None, fault=None, resume=False):
    return RunFolder(FaultyGrid(nodes, fault).serve(out, DEFAULT | (overrides or {}), resume))


def watched(nodes, out, overrides=None, resume=False):
    """Each site's replies."""
    replies = {}

    def watch(grid, site, server_round, message):
        replies.setdefault(site, []).append(reply := grid.deliver(message))
        return [reply]

    serve(nodes, out, overrides, watch, resume)
    return replies
