"""A saved model's results on labelled images, as `evaluate` gives them."""

from collections.abc import Sequence
from pathlib import Path

from fedsap_app.common.errors import listing
from fedsap_app.common.names import natural_order
from fedsap_app.common.tables import percent, table
from fedsap_app.evaluation.counts import calibration_error, reliability
from fedsap_app.evaluation.measures import Measures
from fedsap_app.evaluation.measuring import measure
from fedsap_app.evaluation.predictions import Predictions
from fedsap_app.geometry.metrics import confusion

WIDEST_MATRIX = 30
ERRORS = {"missed": "Findings missed", "false_alarms": "False alarms"}


class Assessment(Measures):
    """The measures of `summary.json`'s `model`, and what else is known of these images."""

    rule: str
    images: int
    recall: dict[str, float]
    confusion: dict[str, dict[str, int]]  # [true class][predicted class]
    calibration_error: float  # The mean gap between confidence and accuracy, in ten bins.
    unknown_classes: list[str]  # Not among the model's; with one label, they count as wrong.
    training_images_left_out: int = 0
    skipped: list[str]
    outside_window: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def of_predictions(
        cls, predictions: Predictions, classes: Sequence[str], normal: int | None, **facts: object
    ) -> "Assessment":
        measures = measure(predictions, classes, normal)
        names = sorted(measures.per_class, key=natural_order)
        rows: dict[str, dict[str, int]] = {n: {} for n in names if predictions.task.is_exclusive}
        cells = confusion(predictions.named, predictions.truth, len(classes)) if rows else []
        for true, named, count in cells:
            rows[classes[true]][classes[named]] = count
        figures = {
            "images": measures.test_images,
            "recall": {name: measures.per_class[name].sensitivity for name in names},
            "confusion": rows,
            "calibration_error": calibration_error(reliability(predictions)),
        }
        return cls.model_validate(dict(measures) | figures | facts)

    def __str__(self) -> str:
        cases = self.test_cases or self.test_groups
        groups = f" in {cases} groups" if cases < self.images else ""
        lines = table(
            [
                ["Images", f"{self.images}{groups}"],
                ["Balanced accuracy", self.text("balanced_accuracy")],
                *(
                    [title, self.text(name)]
                    for name, title in ERRORS.items()
                    if self.estimate(name)
                ),
                ["Accuracy", self.text("accuracy")],
                ["Always the commonest class", percent(self.baseline)],
                ["AUROC", self.text("auroc")],
                ["Average precision", self.text("average_precision")],
                ["Calibration error", percent(self.calibration_error)],
            ]
        )
        rows = [["Class", "correct", "sensitivity", "specificity"]]
        for name in self.recall:
            each = self.per_class[name]
            hits = f"{round(self.recall[name] * each.images)}/{each.images}"
            rows.append([name, hits, each.text("sensitivity"), each.text("specificity")])
        lines += ["", *table(rows), "", "In brackets are 95% intervals."]
        lines += ["", *self._matrix()] if self.confusion else []
        if self.unknown_classes:
            fate = "all wrong" if self.confusion else "not scored"
            lines.append(f"Unknown to the model, so {fate}: {listing(self.unknown_classes)}.")
        return "\n".join(lines)

    def _matrix(self) -> list[str]:
        predicted = {name for row in self.confusion.values() for name in row}
        names = sorted(predicted | set(self.confusion), key=natural_order)
        if len(names) > WIDEST_MATRIX:
            return ["--json gives the confusion matrix."]
        numbers = {name: f"({number})" for number, name in enumerate(names, 1)}
        rows: list[list[object]] = [["True class, named as", *numbers.values()]]
        for name, number in numbers.items():
            row = self.confusion.get(name, {})
            rows.append([f"{number} {name}", *(row.get(other, ".") for other in names)])
        return table(rows)
