"""Per-round metrics as TensorBoard event files."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from fedsap_app.common.errors import InputError
from fedsap_app.report.subject import Subject


def write_tensorboard(folder: Path) -> Path:
    if find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs that extra: pip install '.[tensorboard]'.")
    from torch.utils.tensorboard import SummaryWriter

    subject = Subject.open(folder.expanduser().resolve())
    root = subject.folder / "tensorboard"
    shutil.rmtree(root, ignore_errors=True)
    for run in (run for group in subject.distinct for run in group.runs.values()):
        with SummaryWriter(root / run.path.name) as writer:
            for row in run.read_metrics():
                for section in "accuracy", "validation", "train", "loss_weights", "bytes":
                    for name, value in row.get(section, {}).items():
                        if value is not None:
                            writer.add_scalar(f"{section}/{name}", value, row["round"])
    return root
