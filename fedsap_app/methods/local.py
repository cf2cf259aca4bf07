"""Training alone: the baseline that every federation has to beat."""

from fedsap_app.server.strategy import Method


class Local(Method):
    """Cross-entropy on each client's own images. Nothing is exchanged."""

    name = "local"
