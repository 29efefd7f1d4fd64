"""What a member notes when set-up ends, by which its folder can be resumed."""

from phalanx.core.errors import InputError
from phalanx.experiment.checkpoint import Checkpoint
from phalanx.experiment.folder import RunFolder
from phalanx.runners.network import audit

_BEFORE_THE_RECORD = {"schema.json", "experiment.toml"}


def load_record(folder: RunFolder, name: str, resume: bool) -> Checkpoint | None:
    """The record, or `None` if the folder is free: a member that never got that far may retry."""
    if resume and (saved := Checkpoint.load(folder, name=name)) is not None:
        return saved
    if not folder.path.is_dir():
        folder.check_unused()
    elif files := {path.name for path in folder.path.iterdir()} - {audit.NAME}:
        if not resume:
            folder.check_unused()
        if files - _BEFORE_THE_RECORD:
            raise InputError(f"{folder.path} holds no run of this member to resume")
    return None
