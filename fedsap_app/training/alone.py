"""The strongest that a site can do by itself: `local`, and what `alone` means for every method."""

from collections.abc import Mapping

from fedsap_app.common.seeds import derive
from fedsap_app.config.schema import DEFAULT_ROUNDS
from fedsap_app.models.network import CosineHead, Network, is_tuned, under_linear_head
from fedsap_app.models.tuning import TunedThroughParts
from fedsap_app.prototypes.rules import Rules, only
from fedsap_app.training.closed_form import Candidate, discriminant, first_unless_beaten
from fedsap_app.training.devices import seed_torch
from fedsap_app.training.learner import Learner
from fedsap_app.training.loop import fit
from fedsap_app.training.patches import learn_alone, through, with_features

TUNING_SCALE = 16.0


class AloneLearner(Learner):
    """Trains on cross-entropy. Behind a pretrained encoder the closed form is often better, so it
    ends with that unless training did clearly better on its validation images. Where features
    are read from patches, it has only the closed form."""

    missed_rounds = False  # Whether the run's method gave it no rounds to train in.

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        if self.data.patches:
            return {}
        if self.settings.model.rank:
            if self.round not in self.tuning_rounds:
                return {}
            if not is_tuned(self.network):
                self._learn_parts_to_tune_through()
                features = self.data.storable_features(self.network)
                sums, _ = self.task.sums(features, self.data.train.labels, self.num_classes)
                self.network.head.load_state_dict(CosineHead.towards(sums, TUNING_SCALE))
        return super().train(weights)

    def classifier(self) -> tuple[Network, Rules]:
        if self.data.patches:
            self.parts, own = learn_alone(self.data, self.shared_rows, self.num_classes)
            self.data = with_features(self.data, self.parts, own)
            closed_form = discriminant(self, self.network)
            return closed_form.network, closed_form.rules
        if not self.settings.model.is_frozen or self.round <= self.settings.num_rounds:
            return super().classifier()
        if not self.settings.model.rank:
            self._train_out()
        self._learn_parts_to_tune_through()
        kinds = (True, False) if self.settings.model.rank else (False,)
        closed = [discriminant(self, under_linear_head(self.network, tuned)) for tuned in kinds]
        rules = Rules(self.class_counts > 0, log_prior=only(self.class_counts > 0), default="head")
        trained = Candidate(self.network, rules, {})
        best = first_unless_beaten(self, *closed, trained)
        self.choices = best.choices
        return best.network, best.rules

    def _learn_parts_to_tune_through(self) -> None:
        encoder = self.network.encoder
        if isinstance(encoder, TunedThroughParts) and not encoder.parts.whitening.any():
            data = through(encoder, self.data)
            encoder.set_parts(learn_alone(data, self.shared_rows, self.num_classes)[0])

    def _train_out(self) -> None:
        """Frozen features are cheap, so alone never has fewer rounds than a default run."""
        settings = self.settings
        first = 1 if self.missed_rounds else settings.num_rounds + 1
        for number in range(first, max(settings.num_rounds, DEFAULT_ROUNDS) + 1):
            seed_torch(derive(settings.seed, "train", number, self.client), self.device)
            fit(self.network, self.data.train, settings.train.in_round(number))
