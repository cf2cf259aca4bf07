"""FedProto's protocol on the full MNIST, with the preset's settings untuned."""

from common import arguments, record, spread, summary_of


def main():
    parser = arguments(__doc__, "mnist")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    results = {}
    for method in ("fedproto", "fedsap", "local"):
        summaries = [
            summary_of(
                options.work / "mnist" / f"{method}-{seed}",
                "mnist",
                {"data.source": options.mnist, "method": method, "seed": seed, "eval-every": 20},
            )
            for seed in range(options.seeds)
        ]
        results[method] = {
            rule: spread(summary["accuracy"][rule] for summary in summaries)
            for rule in ("head", "prototype")
            if summaries[0]["accuracy"][rule] is not None
        }
        record("mnist", results)


if __name__ == "__main__":
    main()
