"""Models on the Hugging Face hub."""

from pathlib import Path

from convflow.errors import ModelError, ModelNotFoundError

SCHEME = "hf://"


def download(address: str) -> Path:
    """`hf://owner/repo/path`, or `hf://owner/repo@revision/path`, by way of the hub's own cache."""
    match address.removeprefix(SCHEME).split("/", 2):
        case [owner, repository, path] if owner and repository and path:
            repository, _, revision = repository.partition("@")
        case _:
            raise ModelError(f"{address!r} is not a hub address; write {SCHEME}owner/repo/path/file.onnx")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(f"{owner}/{repository}", path, revision=revision or None))
    except Exception as error:  # the client lets through those of whichever HTTP library it uses
        reason = str(error).strip().partition("\n")[0]
        raise ModelNotFoundError(
            f"could not get {address} from the Hugging Face hub ({reason}). "
            "Check the address and the connection, or give the path of a local copy"
        ) from error
