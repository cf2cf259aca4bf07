"""A site's side: what the handlers of `client_app.py` call."""
