"""Fetching files from the Hugging Face Hub, and saying what to do when that fails.

The Hub's client keeps the cache, finds the token, and falls back on the cache when it is offline.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

#: The arguments of `from_pretrained` that are the client's.
_HUB_OPTIONS = "revision", "token", "cache_dir", "local_files_only"

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def take_hub_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove the client's options from the keywords of a `from_pretrained`, and return them."""
    return {name: keywords.pop(name) for name in _HUB_OPTIONS if name in keywords}


def _explained(name: str, error: Exception, options: dict[str, Any]) -> OSError:
    from huggingface_hub import constants, errors

    start = f"model: {name!r} is not a folder, and"
    if isinstance(error, errors.GatedRepoError):  # a kind of the next
        return PermissionError(
            f"{start} is gated on the Hugging Face Hub; accept its terms there, and {_LOG_IN}"
        )
    if isinstance(error, errors.RepositoryNotFoundError):  # the Hub does not tell missing from private
        return FileNotFoundError(
            f"{start} the Hugging Face Hub shows no such model; if it is private, {_LOG_IN}"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        revision = options.get("revision") or "main"
        return FileNotFoundError(f"revision: got {revision!r}, expected a branch, tag or commit of {name!r}")
    if isinstance(error, errors.HFValidationError):
        return FileNotFoundError(f"model: got {name!r}, which is neither a folder nor a name on the Hub")
    if isinstance(error, errors.LocalEntryNotFoundError):
        if options.get("local_files_only") or constants.HF_HUB_OFFLINE:
            setting = "local_files_only" if options.get("local_files_only") else "HF_HUB_OFFLINE"
            return FileNotFoundError(
                f"{start} is not wholly in the Hugging Face cache, while {setting} is set"
            )
        start = f"{start} is not wholly in the cache, and"
    cause = " ".join(str(error.__cause__ or error).split()) or type(error).__name__
    return OSError(f"{start} could not be fetched from the Hugging Face Hub: {cause}")


def download(name: str, patterns: list[str], **options: Any) -> Path:
    """The cache's folder for one commit of a model, with those of its files that match `patterns`."""
    # Slow to import, and a local folder does not need it.
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        # The commit is found as Transformers finds it. A mirror's API may name one that it cannot list.
        with suppress(errors.EntryNotFoundError):  # a tokenizer may stand alone
            options = options | {
                "revision": Path(hf_hub_download(name, "config.json", **options)).parent.name
            }
        return Path(snapshot_download(name, allow_patterns=patterns, **options))
    except Exception as error:  # the client's own errors and its HTTP library's share no base class
        raise _explained(name, error, options) from error
