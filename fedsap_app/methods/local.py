"""Training alone: the baseline that every federation has to beat."""

from fedsap_app.methods.method import Method


class Local(Method):
    """Cross-entropy on each client's own images. Nothing is exchanged."""

    trains_alone = True
    stackable = True
