"""Choose the encoder of `own-images`, on validation images alone."""

from common import SEEDS, arguments, record, spread, summary_of

CANDIDATES = [
    ("hf/facebook/dinov2-small", 112),
    ("timm/resnet18.a1_in1k", 128),
    ("timm/resnet50.a1_in1k", 128),
    ("hf/facebook/dinov2-small", 168),
]


def main():
    options = arguments(__doc__, "office-caltech").parse_args()
    results = {}
    for name, size in CANDIDATES:
        summaries = [
            summary_of(
                options.work / "encoders" / f"{name.split('/')[-1]}-{size}-{seed}",
                "own-images",
                {
                    "data.source": options.office_caltech,
                    "data.image-size": size,
                    "model.name": name,
                    "fedlda.trust": "pooled",
                    "privacy.whole-matrix": True,
                    "rounds": 1,  # One feature vector for an image, from every encoder.
                    "seed": seed,
                },
            )
            for seed in SEEDS
        ]
        results[f"{name} at {size}"] = {
            rule: spread(summary["validation"][rule] for summary in summaries)
            for rule in ("head", "all_classes")
        }
        record("encoders", results)


if __name__ == "__main__":
    main()
