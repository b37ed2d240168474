"""The error of a picture or clip that cannot be used."""


class MediaError(Exception):
    """Has a finding's code, message and fix. The caller knows the row."""

    def __init__(self, code: str, message: str, fix: str) -> None:
        super().__init__(code, message, fix)
        self.code = code
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message} Fix: {self.fix}"


def undecodable(location: str, reason: object) -> MediaError:
    message = f"{location} cannot be decoded: {str(reason).rstrip('.')}."
    return MediaError("media-undecodable", message, "Replace the file, or remove the row.")


def truncated(location: str) -> MediaError:
    message = f"{location} is truncated: the file ends before its content does."
    return MediaError("media-truncated", message, "Copy or download the file again, or remove the row.")


def too_large(location: str, excess: str) -> MediaError:
    return MediaError(
        "media-too-large", f"{location} is too large: {excess}.", "Scale it down or shorten it."
    )
