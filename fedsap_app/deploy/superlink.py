"""Flower's SuperLink, without the lines that our own polling and checks would fill its log with."""

import logging

from flwr.superlink.cli.flower_superlink import flower_superlink

ROUTINE = ("ListRuns", "ListNodes", "/list-runs", "/list-nodes", "Heartbeat interval 0.0")


def is_news(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage() for words in ROUTINE)


if __name__ == "__main__":
    for name in "flwr", "uvicorn.access":
        logging.getLogger(name).addFilter(is_news)
    flower_superlink()
