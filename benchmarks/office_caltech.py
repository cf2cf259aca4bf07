"""`own-images` on Office-Caltech: accuracy against pooled data."""

import csv
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from common import SEEDS, arguments, record, spread, summary_of
from features import joined, sites_of
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from fedsap_app import Classifier
from fedsap_app.common.tensors import load_tensors
from fedsap_app.data.pixels import decode
from fedsap_app.geometry.discriminant import Moments, oracle_shrinkage


def pooled_features(run):
    """The features and labels of all sites' training, validation and test images."""
    parts = map(joined, zip(*sites_of(run), strict=True))
    return [(part.features.double().numpy(), part.labels.numpy()) for part in parts]


def references(run):
    """Pooled logistic regression, tuned on validation images; and agreement with scikit-learn."""
    train, validation, test = pooled_features(run)
    fits = [LogisticRegression(C=c, max_iter=2000).fit(*train) for c in (0.1, 1, 10, 100, 1000)]
    best = max(
        fits, key=lambda fit: balanced_accuracy_score(validation[1], fit.predict(validation[0]))
    )
    state = load_tensors(run / "checkpoint.safetensors")
    moments = Moments(state["counts"], state["sums"], state["scatter"])
    within = moments.full_scatter() - moments.sums.T @ (moments.sums / moments.counts[:, None])
    shrinkage = oracle_shrinkage(within / len(train[1]), len(train[1]))
    lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage).fit(*train)
    theirs = (lda.decision_function(test[0]) - np.log(lda.priors_)).argmax(1)
    ours = (test[0] @ state["head/weight"].numpy().T + state["head/bias"].numpy()).argmax(1)
    return balanced_accuracy_score(test[1], best.predict(test[0])), np.mean(ours == theirs)


def reproduction(run, summary, site):
    """One site's accuracy on its test images, as reported and from its saved model."""
    model = run / "clients" / site
    with (model / "images.csv").open() as file:
        truth = {
            row["path"]: row["label"] for row in csv.DictReader(file) if row["split"] == "test"
        }
    classifier = Classifier(model)
    with tempfile.TemporaryDirectory() as scratch:
        classifier.export_onnx(Path(scratch) / "model.onnx")
        session = onnxruntime.InferenceSession(Path(scratch) / "model.onnx")
    size = session.get_inputs()[0].shape[-1]
    images = np.stack([decode(Path(path), (size, size, 3)) for path in truth])
    batch = images.transpose(0, 3, 1, 2).astype("float32") / 255
    (scores,) = session.run(["probabilities"], {"images": batch})
    return {
        "images": len(truth),
        "reported": summary["per_client"][site]["rules"]["all_classes"]["accuracy"],
        "predict": np.mean([p.label == truth[str(p.path)] for p in classifier.predict(*truth)]),
        "onnxruntime": np.mean(np.array(classifier.classes)[scores.argmax(1)] == [*truth.values()]),
    }


def main():
    options = arguments(__doc__, "office-caltech").parse_args()
    runs = [options.work / "office-caltech" / str(seed) for seed in SEEDS]
    settings = {"data.source": options.office_caltech, "data.partition": "natural"}
    settings |= {
        "fedlda.trust": "pooled",
        "model.precision": "float32",
        "privacy.whole-matrix": True,
    }
    summaries = [
        summary_of(run, "own-images", settings | {"seed": seed})
        for run, seed in zip(runs, SEEDS, strict=True)
    ]
    pooled, agreement = zip(*map(references, runs), strict=True)
    results = {
        "own_images": spread(each["accuracy"]["head"] for each in summaries),
        "own_images_alone": spread(each["alone"]["accuracy"]["head"] for each in summaries),
        "all_classes": spread(each["accuracy"]["all_classes"] for each in summaries),
        "all_classes_alone": spread(each["alone"]["accuracy"]["all_classes"] for each in summaries),
        "all_classes_pooled_logistic_regression": spread(pooled),
        "predictions_equal_to_scikit_learn_lda": spread(agreement),
        "reproduction": [
            reproduction(run, summary, site)
            for run, summary, site in zip(
                runs, summaries, ("caltech", "webcam", "amazon"), strict=True
            )
        ],
    }
    return record("office-caltech", results)


if __name__ == "__main__":
    main()
