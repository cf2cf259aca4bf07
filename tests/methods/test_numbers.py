"""Each method's numbers on a tiny run, so that no change moves them unnoticed.

After a change that is meant to: python -m tests.methods.test_numbers
"""

import json
import tempfile
from pathlib import Path

import pytest

from fedsap_app.config.registry import METHODS
from fedsap_app.results.folder import RunFolder
from tests.support import ROOT, checkpoint, models, needs, small_run

RECORDED = ROOT / "tests" / "stored" / "numbers.json"
TINY = {"clients": 2, "rounds": 2, "data.shots": 8, "data.common-per-class": 2}


def numbers(method, folder):
    run = small_run(folder, TINY | {"method": method} | needs(method))
    last = RunFolder(run.folder).read_metrics()[-1]
    found = {name: value for name, value in last["train"].items() if name.startswith("loss/")}
    for name, tensors in ("server", checkpoint(run.folder)), ("clients", models(run.folder)):
        values = [tensor.double().abs() for key, tensor in tensors.items() if "centres" not in key]
        found[name] = sum(float(value[value < 1e20].sum()) for value in values)
    return found | {f"bytes/{way}": size for way, size in last["bytes"].items()}


@pytest.mark.parametrize("method", METHODS)
def test_the_numbers_are_those_recorded(tmp_path, method):
    recorded = json.loads(RECORDED.read_text())[method]
    # Processors round differently.
    assert numbers(method, tmp_path / "run") == pytest.approx(recorded, rel=5e-3, abs=1e-4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = {method: numbers(method, Path(scratch) / method) for method in METHODS}
    rounded = json.loads(json.dumps(rows), parse_float=lambda text: float(f"{float(text):.6g}"))
    lines = [f"{json.dumps(method)}: {json.dumps(row)}" for method, row in rounded.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
