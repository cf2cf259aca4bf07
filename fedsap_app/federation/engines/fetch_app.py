"""The ServerApp of `fedsap deploy fetch`, which writes a finished run's results to its log."""

import base64

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsap_app.common.errors import InputError
from fedsap_app.common.events import FilePart, FolderNamed, emit
from fedsap_app.federation.engines.serving import logging_for_flower
from fedsap_app.federation.engines.submitting import FILES
from fedsap_app.results.folder import RunFolder

PART_BYTES = 200_000
MAX_BYTES = 50 * 10**6
app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    with logging_for_flower(context.run_config):
        send(RunFolder.at(str(context.run_config["fetch"])))


def send(folder: RunFolder) -> None:
    folder.settings()
    if not folder.summary.exists():
        raise InputError(f"{folder.path} has not finished. Wait for it, or resume it.")
    paths = [path for name in FILES if (path := folder.path / name).is_file()]
    if sum(path.stat().st_size for path in paths) > MAX_BYTES:
        raise InputError(f"{folder.path} has over 50 MB of results. Copy them with scp.")
    emit(FolderNamed(folder=str(folder.path)))
    for path in paths:
        content = path.read_bytes()
        starts = range(0, len(content) or 1, PART_BYTES)
        for start in starts:
            text = base64.b64encode(content[start : start + PART_BYTES]).decode()
            emit(FilePart(name=path.name, base64=text, parts=len(starts)))
    emit(FilePart(name="", base64="", parts=1))  # The end.
