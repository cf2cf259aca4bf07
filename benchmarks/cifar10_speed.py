"""A round of the `cifar10` preset on a CPU, beside another checkout of FedSAP.

Both have the default settings, but for fewer rounds and common test images. The first round is
left out of the time. A few steps in float64 show whether the arithmetic is still plain PyTorch's.
"""

import tempfile
from copy import deepcopy
from pathlib import Path

import torch
from parts.common import FEDSAP, arguments, record
from speed import Watched
from torch import nn

import fedsap_app
from fedsap_app.config.registry import traits_of
from fedsap_app.models.network import build_network
from fedsap_app.models.planning import plan_model
from fedsap_app.models.weights import locate_weights
from fedsap_app.results.folder import RunFolder
from fedsap_app.training.examples import Examples
from fedsap_app.training.loop import fit

ROUNDS, STEPS = 3, 3


def timed(checkout, source):
    with tempfile.TemporaryDirectory() as scratch:
        words = [f"data.source={source}", f"rounds={ROUNDS}", "data.common-per-class=1"]
        command = [*FEDSAP, "run", "cifar10", *words, "device=cpu", "report=false"]
        watched = Watched([*command, "--out", scratch], every=2, checkout=checkout)
        return watched.figures(RunFolder(Path(scratch)).read_metrics())


def largest_difference_in_float64():
    settings = fedsap_app.load_settings("cifar10", {"train.epochs": STEPS})
    name, train = settings.model.name[0], settings.train.model_copy(update={"augment": "none"})
    weights = locate_weights(name)
    blueprint = plan_model(
        settings.model, settings.data, traits_of(settings.method), name, weights, None
    )
    torch.manual_seed(0)
    ours = build_network(blueprint, 10, weights).double()
    plain = deepcopy(ours).train()
    for layer in (each for each in plain.modules() if isinstance(each, nn.Conv2d)):
        layer.__class__ = nn.Conv2d
    batch = Examples(torch.rand(32, 3, 32, 32).double(), torch.arange(32) % 3)
    optimiser = torch.optim.SGD(plain.parameters(), train.lr, train.momentum)
    for _ in range(STEPS):
        optimiser.zero_grad()
        nn.functional.cross_entropy(plain(batch.inputs)[1], batch.labels).backward()
        optimiser.step()
    fit(ours, batch, train)
    theirs = plain.state_dict()
    return max(float((t - theirs[key]).abs().max()) for key, t in ours.state_dict().items())


def main():
    parser = arguments(__doc__, "cifar10")
    parser.add_argument("--before", type=Path, required=True, help="the other checkout")
    options = parser.parse_args()
    checkouts = {"before": options.before, "now": None}
    source = Path(options.cifar10).absolute()
    results = {name: timed(path, source) for name, path in checkouts.items()}
    ratio = results["before"]["seconds_per_round"] / results["now"]["seconds_per_round"]
    results |= {"times_faster": round(ratio, 2), "float64": largest_difference_in_float64()}
    record("cifar10-speed", results)


if __name__ == "__main__":
    main()
