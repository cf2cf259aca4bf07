"""A process that takes a comparison's runs one after another, and so loads PyTorch only once.

It reads a run's folder from each line of its input, and answers with a line once that has ended.
"""

import json
import os
import sys
import traceback
from pathlib import Path

from fedsap_app.common.errors import FedSAPError
from fedsap_app.common.hardware import collect_garbage_rarely
from fedsap_app.federation.engines.api import resume

LOG = "log.txt"


def main() -> None:
    collect_garbage_rarely()
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    for line in sys.stdin:
        folder, failure = Path(json.loads(line)), ""
        with (folder / LOG).open("w") as log:
            for stream in sys.stdout, sys.stderr:
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())
        try:
            resume(folder)
        except Exception as error:
            is_ours = isinstance(error, FedSAPError)
            failure = (str(error) if is_ours else repr(error)).partition("\n")[0]
            print(f"Error: {error}" if is_ours else traceback.format_exc(), file=sys.stderr)
        sys.stdout.flush()
        print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    main()
