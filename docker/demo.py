"""Usage: demo.py FOLDER

Fills FOLDER/server, FOLDER/a and FOLDER/b for the demo, unless that has been done.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

CLASSES = {"a": range(6), "b": range(4, 10)}


def main(root: Path) -> None:
    if (root / "server" / "server.yaml").exists():
        return
    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        holders = [site for site, held in CLASSES.items() if label in held]
        folder = root / holders[index % len(holders)] / "data" / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(folder / f"{index}.png")
    with tempfile.TemporaryDirectory() as out:
        options = ["--host", "server", "--sites", ",".join(CLASSES), "--out", out]
        subprocess.run([sys.executable, "-m", "fedsap_app", "deploy", "init", *options], check=True)
        for site in CLASSES:
            shutil.copytree(Path(out, "sites", site), root / site, dirs_exist_ok=True)
        shutil.copytree(Path(out, "server"), root / "server", dirs_exist_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
