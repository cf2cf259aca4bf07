"""What a site of version 0.1 kept in other places."""

from pathlib import Path


def unnumbered_models(state: Path) -> list[Path]:
    """The oldest first. It had no history, and moved `latest` to each run's model in turn."""
    found = (path for path in state.glob("*/model/") if not path.parent.is_symlink())
    return sorted(found, key=lambda path: path.stat().st_mtime)


def audit_folders(state: Path, records: Path) -> list[Path]:
    """Its node had no folder for records, so version 0.2's ClientApp logged to the state folder."""
    return [state, records]
