"""Naming the files that people take for models."""

_AGAIN = "Download the model again, from its direct link."
_SIGNATURES = (
    (b"version https://git-lfs", "a git-lfs pointer, not the model. Run `git lfs pull`, or download the file itself."),
    (b"\x89HDF", "an HDF5 (Keras) file, which Weightloom does not read. Use the model's safetensors release."),
    (b"\x1f\x8b", "a gzip archive. Unpack it first."),
    (b"7z\xbc\xaf", "a 7-Zip archive. Unpack it first."),
    (b"Rar!", "a RAR archive. Unpack it first."),
    (b"\x89PNG", "a PNG picture, not a model. Pick the model's file."),
    (b"<", f"an HTML or XML page, probably a login or error page. {_AGAIN}"),
    (b"{", f"JSON text, probably a server's error message. {_AGAIN}"),
)


def impostor(head: bytes) -> str:
    """What a file that is no model really is, and what to do about it."""
    if not head:
        return f"empty. {_AGAIN}"
    if not any(head):
        return f"blank where its header should be: the download has not finished. {_AGAIN}"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    for signature, verdict in _SIGNATURES:
        if text.startswith(signature):
            return verdict
    return f"not a safetensors file, a GGUF or a PyTorch pickle (it begins {head[:24]!r}), or is cut off. {_AGAIN}"
