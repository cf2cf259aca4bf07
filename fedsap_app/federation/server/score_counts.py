"""The sites' counts of held-out results, which set thresholds and show what each site can name."""

from collections.abc import Sequence

import torch

from fedsap_app.common.tensors import Tensors
from fedsap_app.config.schema import Settings
from fedsap_app.data.names import aimed_classes
from fedsap_app.federation.checks import Rejected, Update
from fedsap_app.federation.messages import CALL_COUNTS, SCORE_COUNTS
from fedsap_app.federation.server.dispatcher import UploadForm
from fedsap_app.privacy.totals import Totals
from fedsap_app.prototypes.pooled import Pooled
from fedsap_app.results.held_out import no_calls, no_counts
from fedsap_app.results.progress import Progress
from fedsap_app.training.tasks.thresholds import BINS


def counts_form(settings: Settings, classes: dict[str, str]) -> UploadForm:
    aimed = aimed_classes(settings.target, settings.data, classes)
    template = {SCORE_COUNTS: no_counts(len(aimed)), CALL_COUNTS: no_calls(len(classes))}
    totals = Totals(settings.privacy, template, lambda _: Pooled.SUM, list(classes))
    return UploadForm(template, _check_counts, totals if settings.privacy.is_on else None)


def _check_counts(update: Update) -> None:
    if any((counts < 0).any() for counts in update.tensors.values()):
        raise Rejected("its counts of scores are negative")


def keep_counts(progress: Progress, updates: Sequence[Update]) -> None:
    """Add the counts up, and put them where the checkpoint finds them."""

    def total(name: str) -> list[float]:
        counts = torch.stack([update.tensors[name] for update in updates])
        return counts.sum(0).round(decimals=6).flatten().tolist()

    progress.score_counts, progress.call_counts = total(SCORE_COUNTS), total(CALL_COUNTS)


def pooled_counts(progress: Progress) -> Tensors:
    """All sites' counts, as the closing task carries them."""
    counts = {}
    if scores := progress.score_counts:
        counts[SCORE_COUNTS] = torch.tensor(scores, dtype=torch.float64).view(2, -1, 2, BINS)
    if progress.score_counts is not None and (calls := progress.call_counts):
        counts[CALL_COUNTS] = torch.tensor(calls, dtype=torch.float64).view(-1, 2, 2)
    return counts
