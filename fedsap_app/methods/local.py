"""Training alone: the baseline that every federation has to beat."""

from fedsap_app.methods.method import Method
from fedsap_app.training.closed_form import AloneLearner


class Local(Method):
    """Each client does the best that it can with its own images. Nothing is exchanged."""

    learner = AloneLearner

    multi_label = True
    trains_alone = True
    summable = True
    stackable = True
