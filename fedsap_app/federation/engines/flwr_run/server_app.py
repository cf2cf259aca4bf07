"""`server_app.py`, as pyproject.toml names it."""

from fedsap_app.common.code import SERVER_APP, load_app

app = load_app(SERVER_APP)
