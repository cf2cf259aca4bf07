"""`flwr run` imports this package when it checks the app, just before it needs a connection."""

from fedsap_app.engines.flwr_run.local_run import complete
from fedsap_app.flower.local_connection import supply_if_asked_for

supply_if_asked_for(complete)
