"""Makes a site of the fault drill corrupt its uploads, as the file $DRILL_FAULT says."""

import os
import sys
from pathlib import Path

if "fedsap_app.deploy.worker" in sys.orig_argv:
    from flwr.app import Array
    from flwr.clientapp import ClientApp

    honest = ClientApp.__call__

    def tampering(self, message, context):
        reply, fault = honest(self, message, context), Path(os.environ["DRILL_FAULT"])
        if fault.exists() and "arrays" in reply.content:
            arrays = reply.content["arrays"]
            values = arrays["prototypes"].numpy()
            wrong = values * float("nan") if fault.read_text() == "nan" else values[:, 1:].copy()
            arrays["prototypes"] = Array(wrong)
        return reply

    ClientApp.__call__ = tampering
