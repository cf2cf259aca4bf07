"""The SuperLink's routes that the gateway has to know."""

NODE_ROUTES = (
    "activate-node",
    "deactivate-node",
    "send-node-heartbeat",
    "pull-messages",
    "push-messages",
    "pull-object",
    "push-object",
    "confirm-message-received",
    "get-run",
    "get-fab",
)
LARGE_ROUTES = ("push-messages", "push-object")  # Flower cuts arrays into parts of 5 MiB.
ADMIT = "/fedsap/admit"  # On the SuperLink: whether a request's headers are a registered node's.
