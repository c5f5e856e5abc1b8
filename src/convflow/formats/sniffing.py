"""Says what a file that is not a model is instead."""

_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`, or download the raw file",
    b"<!doctype html": "an HTML page, probably from a failed download; download the raw file",
    b"<html": "an HTML page, probably from a failed download; download the raw file",
    b"pk\x03\x04": "a ZIP archive (perhaps a PyTorch or Keras checkpoint); unpack it, or export the model to ONNX",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"{": "JSON text, not a model; give the model's own file",
}


def impostor(data: bytes) -> str | None:
    if not data:
        return "empty; download or export it again"
    if data[4:8] == b"ORTM":
        return "in ONNX Runtime's own .ort format; give the .onnx file that it was made from"
    start = data[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((verdict for signature, verdict in _SIGNATURES.items() if start.startswith(signature)), None)
