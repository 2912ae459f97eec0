"""Finds the dataset: in a folder, or on the Hugging Face Hub."""

import re
from pathlib import Path

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.routing.loading import PARQUET_FILES
from handoff_gate_harness.errors import InfrastructureError

_HUB_NAME = re.compile(
    r"(?:https://huggingface\.co/datasets/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\S+))?"
)


def locate(data: str | Path) -> Path:
    """Text of the form `owner/name[@revision]` is a Hub dataset, unless `owner` is a folder here."""
    name = _HUB_NAME.fullmatch(data) if isinstance(data, str) else None
    if not name or Path(name.string.partition("/")[0]).is_dir():
        return Path(data).expanduser()
    return _download(name["repo"], name["revision"])


def _download(repo: str, revision: str | None) -> Path:
    """The client keeps its own cache, and reads HF_TOKEN, HF_ENDPOINT and HF_HUB_OFFLINE."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(
            snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=PARQUET_FILES)
        )
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        missing = (
            f"revision '{revision}'" if isinstance(error, errors.RevisionNotFoundError) else "such dataset"
        )
        raise InputError(
            f"There is no folder '{repo}', and the Hugging Face Hub has no {missing}; "
            "correct the name, or set HF_TOKEN if it is private."
        ) from None
    except Exception as error:  # the client's versions differ in their HTTP library, and so in its errors
        raise InfrastructureError(
            f"There is no folder '{repo}', and it could not be downloaded from the Hugging Face Hub "
            f"({type(error).__name__}); check the connection, or give a folder that holds the dataset."
        ) from error
