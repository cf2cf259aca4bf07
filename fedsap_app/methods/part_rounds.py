"""The first rounds of a run behind DINOv2, in which the sites learn part prototypes from sums.

round 1        sites send sums of their tokens, from which the prototypes start
rounds 2 to 4  sites send sums of the patches that match each prototype best
"""

from collections.abc import Sequence

import torch

from fedsap_app.common.tensors import Tensors, prefixed, total, under
from fedsap_app.federation.messages import Rejected, Update
from fedsap_app.privacy.low_rank import shared_token_sums
from fedsap_app.prototypes.parts import SUMMARIES, Parts, PartSums, TokenSums, part_count
from fedsap_app.training.examples import ClientData
from fedsap_app.training.learner import Learner
from fedsap_app.training.patches import first_sums

PARTS, TOKENS = "parts/", "tokens/"


def parts_in(tensors: Tensors) -> Parts | None:
    """Return the parts in the server's state or message.

    There are none before the first round's end.
    """
    found = under(PARTS, tensors)
    return Parts.read(found) if found else None


def only_parts(state: Tensors) -> Tensors:
    return prefixed(PARTS, under(PARTS, state))


def first_upload(learner: Learner, data: ClientData) -> Tensors:
    exact, of_means, patches = first_sums(data, learner.shared_rows, learner.num_classes)
    tokens = shared_token_sums(learner, exact, of_means)
    return prefixed(TOKENS, tokens.tensors()) | patches.tensors()


def upload_template(state: Tensors, dim: int, outputs: int) -> Tensors:
    parts = part_count(outputs)
    sums = PartSums(torch.zeros(2, parts).double(), torch.zeros(2, parts, dim).double())
    if parts_in(state):
        return sums.tensors()
    tokens = TokenSums.of(torch.zeros(0, SUMMARIES + 1, dim))
    return prefixed(TOKENS, tokens.tensors()) | sums.tensors()


def check_upload(update: Update) -> None:
    most = max([update.client.train_images, *update.client.counts.values()])
    tokens = under(TOKENS, update.tensors)
    patches = PartSums.read(update.tensors)
    if not patches.are_of_at_most(most) or (
        tokens and not TokenSums.read(tokens).are_of_at_most(most)
    ):
        raise Rejected("its sums of patches cannot come from the images that it enrolled with")


def aggregate(state: Tensors, updates: Sequence[Update]) -> Tensors:
    patches = total(PartSums.read(update.tensors) for update in updates)
    if parts := parts_in(state):
        parts = parts.refined(patches)
    else:
        tokens = total(TokenSums.read(under(TOKENS, update.tensors)) for update in updates)
        parts = Parts.start(tokens, patches)
    return state | prefixed(PARTS, parts.tensors())
