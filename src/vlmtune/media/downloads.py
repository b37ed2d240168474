"""Media behind URLs, fetched once and kept in the cache."""

import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from vlmtune.media.cache_folder import cache_folder
from vlmtune.media.errors import MediaError, too_large

MAX_DOWNLOAD_BYTES = 512 << 20
TIMEOUT_SECONDS = 30


def download(url: str) -> bytes:
    """The cached copy begins with its content's hash, so a damaged one is fetched again."""
    copy = cache_folder("downloads-v1") / hashlib.sha256(url.encode(errors="replace")).hexdigest()
    with suppress(OSError), copy.open("rb") as file:
        digest, content = file.read(32), file.read()
        if hashlib.sha256(content).digest() == digest:
            return content
    content = _fetch(url)
    with suppress(OSError), tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
        partial = Path(scratch, "partial")
        partial.write_bytes(hashlib.sha256(content).digest() + content)
        partial.replace(copy)
    return content


def _fetch(url: str) -> bytes:
    from http.client import HTTPException, IncompleteRead
    from urllib import request

    # urlopen's own opener would follow a redirect to ftp.
    opener = request.OpenerDirector()
    for handler in (
        request.ProxyHandler,
        request.UnknownHandler,
        request.HTTPHandler,
        request.HTTPSHandler,
        request.HTTPDefaultErrorHandler,
        request.HTTPRedirectHandler,
        request.HTTPErrorProcessor,
    ):
        opener.add_handler(handler())
    opener.addheaders = [("User-Agent", "vlmtune")]
    try:
        with opener.open(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), timeout=TIMEOUT_SECONDS) as response:
            content = bytearray()
            while len(content) + (response.length or 0) <= MAX_DOWNLOAD_BYTES:
                chunk = response.read(1 << 20)
                if not chunk and response.length:
                    raise IncompleteRead(bytes(content), response.length)
                if not chunk:
                    return bytes(content)
                content += chunk
    except (OSError, HTTPException, ValueError) as error:
        fix = "Check the address, or download the file and give its path."
        raise MediaError("download-failed", f"{url} could not be fetched: {error}.", fix) from None
    raise too_large(url, f"a download may have {MAX_DOWNLOAD_BYTES >> 20} MiB")
