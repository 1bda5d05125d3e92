"""Requests to web servers and buckets, through fsspec. Each is retried, and no error leaves here with a secret."""

import errno
import html
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache
from http import HTTPStatus
from http.client import responses
from importlib import import_module
from typing import IO, Any, TypeVar
from urllib.parse import unquote, urljoin, urlsplit

from wsi_pipeline.stages.common.errors import PipelineError
from wsi_pipeline.stages.common.extras import needs_extra
from wsi_pipeline.stages.slides.remote.redaction import without_secrets
from wsi_pipeline.stages.slides.remote.retrying import Outage, Unreachable, with_retries

TIMEOUT_SECONDS = 60
LONGEST_THROTTLING = 300  # seconds that one request waits, in all, for a server that asks us to slow down
UNCOMPRESSED = {"Accept-Encoding": "identity"}  # A range counts the bytes as they are sent.
PERMANENT_ERROR_CLASS = re.compile(r"Credential|Token|Profile|SSL|Certificate|Validation|Redirects")

Answer = TypeVar("Answer")

_hosts_down: set[str] = set()

heartbeat: Callable[[], None] = lambda: None  # noqa: E731
"""Called while data arrives. A reader process sets it, so that a long copy or wait is not taken for a hang."""


class Missing(Unreachable):
    """There is no such object."""


class Refused(Unreachable):
    """Access is denied. A bucket that may not be listed also says so of an object that does not exist."""


class Replaced(Unreachable):
    """The object is no longer the version that was opened."""

    def __init__(self, message: str = "it was replaced on the server while it was read. Run the command again."):
        super().__init__(message)


class _Throttled(Exception):
    """The server asks us to slow down, and may say for how many seconds."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds


@dataclass(frozen=True)
class ObjectInfo:
    """One version of a remote file. Without `takes_ranges`, it can only be fetched whole."""

    size: int | None
    etag: str | None = None
    modified: str | None = None
    is_folder: bool = False
    takes_ranges: bool = True


def is_web(url: str) -> bool:
    return url.startswith("http")


def split_query(url: str) -> tuple[str, str]:
    """Return an address without its query, and the query with its question mark. A bucket's address has none."""
    if not is_web(url):
        return url, ""
    path, mark, query = url.partition("?")
    return path, mark + query


def object_info(url: str) -> ObjectInfo:
    if is_web(url):
        return _request(url, lambda storage: _web_info(storage, url))
    return _request(url, lambda storage: _bucket_info(storage, url))


def fetch_range(url: str, version: ObjectInfo, offset: int, size: int) -> bytes:
    """Return exactly these bytes of one version of an object, or raise Replaced."""

    def get(storage: Any) -> bytes:
        if is_web(url):
            data = _web_range(storage, url, version, offset, size)
        elif url.startswith("s3"):
            data = _s3_range(storage, url, version, offset, size)
        else:  # gcsfs takes no condition, so the version is checked after the read.
            data = storage.cat_file(url, start=offset, end=offset + size)
            if _bucket_info(storage, url) != version:
                raise Replaced
        if len(data) != size:
            raise ConnectionError(f"it sent {len(data)} bytes in place of {size}")
        return data

    return _request(url, get)


def fetch_whole(url: str) -> bytes:
    return _request(url, lambda storage: storage.cat_file(url))


def download(url: str, file: IO[bytes]) -> None:
    """Stream a file from a web server that takes no ranges. After a dropped connection it starts again."""

    def get(storage: Any) -> None:
        file.seek(0)
        file.truncate()
        storage.get_file(url, file)

    _request(url, get)


def list_folder(url: str) -> dict[str, bool]:
    """Return the names in a folder, each with whether it is a folder."""
    found = _index_page_links(url) if is_web(url) else _bucket_entries(url)
    return {name: is_folder for name, is_folder in found.items() if name not in ("", ".", "..") and "/" not in name}


def _bucket_entries(url: str) -> dict[str, bool]:
    prefix = url.partition("://")[2] + "/"
    entries = _request(url, lambda storage: storage.ls(url, detail=True))
    return {entry["name"].removeprefix(prefix).rstrip("/"): entry["type"] == "directory" for entry in entries}


def _index_page_links(url: str) -> dict[str, bool]:
    """Read a web folder's index page. fsspec's own listing would not pass the folder's signature on."""
    folder, query = split_query(url)
    page = fetch_whole(f"{folder}/{query}").decode(errors="replace")
    prefix = unquote(urlsplit(folder).path) + "/"
    found = {}
    for _, link in re.findall(r"""href=(["'])(.*?)\1""", page, re.IGNORECASE):
        path = unquote(urlsplit(urljoin(f"{folder}/", html.unescape(link))).path)
        if path.startswith(prefix):
            found[path.removeprefix(prefix).rstrip("/")] = path.endswith("/")
    return found


def _bucket_info(storage: Any, url: str) -> ObjectInfo:
    info = storage.info(url)
    return ObjectInfo(info["size"], etag=info.get("ETag") or info.get("etag"), is_folder=info["type"] == "directory")


def _s3_range(storage: Any, url: str, version: ObjectInfo, offset: int, size: int) -> bytes:
    from fsspec.asyn import sync
    from s3fs.utils import FileExpired

    bucket, key, _ = storage.split_path(url)
    condition = {"IfMatch": version.etag} if version.etag else {}

    async def get() -> bytes:
        span = f"bytes={offset}-{offset + size - 1}"
        answer = await storage._call_s3("get_object", Bucket=bucket, Key=key, Range=span, **condition, **storage.req_kw)
        async with answer["Body"] as body:
            return await body.read()

    try:
        return sync(storage.loop, get)
    except OSError as error:
        if isinstance(error, FileExpired) or _status(error) in (412, 416):
            raise Replaced from None
        raise


def _web_info(storage: Any, url: str) -> ObjectInfo:
    """Ask for one byte. fsspec's own `info` cannot tell whether ranges work, and calls every failure 'not found'."""
    return _web_get(storage, url, {"Range": "bytes=0-0"})[0]


def _web_range(storage: Any, url: str, version: ObjectInfo, offset: int, size: int) -> bytes:
    headers = {"Range": f"bytes={offset}-{offset + size - 1}"}
    if version.etag and not version.etag.startswith("W/"):  # A weak tag never matches.
        headers["If-Match"] = version.etag
    sent, data = _web_get(storage, url, headers)
    # Some servers have no strong tags, and some ignore the condition.
    if version.etag and sent.etag:
        is_same = sent.etag == version.etag
    else:
        is_same = not (sent.modified and version.modified) or sent.modified == version.modified
    if not is_same or sent.size not in (None, version.size):
        raise Replaced
    return data


def _web_get(storage: Any, url: str, headers: dict[str, str]) -> tuple[ObjectInfo, bytes]:
    """Request a range. Return what the answer says of the whole object, and the bytes if it sent just the range."""
    from fsspec.asyn import sync

    async def get() -> tuple[ObjectInfo, bytes]:
        session = await storage.set_session()
        options = storage.kwargs | {"headers": storage.kwargs["headers"] | headers}
        async with session.get(storage.encode_url(url), **options) as answer:
            if answer.status == HTTPStatus.PRECONDITION_FAILED:
                raise Replaced
            if answer.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return ObjectInfo(size=0), b""
            answer.raise_for_status()
            total = answer.headers.get("Content-Range", "").rpartition("/")[2]
            takes_ranges = answer.status == HTTPStatus.PARTIAL_CONTENT and total.isdigit()
            size = answer.content_length if answer.status == HTTPStatus.OK else None
            info = ObjectInfo(
                size=int(total) if takes_ranges else size,
                etag=answer.headers.get("ETag"),
                modified=answer.headers.get("Last-Modified"),
                is_folder=answer.content_type == "text/html",
                takes_ranges=takes_ranges,
            )
            return info, await answer.read() if takes_ranges else b""

    return sync(storage.loop, get)


def _request(url: str, send: Callable[[Any], Answer]) -> Answer:
    """Call `send` with the address's fsspec file system, waiting out dropped connections and throttling."""
    address = without_secrets(url)
    host = "/".join(address.split("/")[:3])

    def attempt() -> Answer:
        try:
            return send(_storage(url.partition(":")[0]))
        except PipelineError:
            raise
        except Exception as error:  # Each storage has errors of its own, and they quote the whole address.
            failure = _explain(error, address)
        finally:
            heartbeat()
        raise failure

    waited = 0.0
    while True:
        try:
            answer = with_retries(attempt, source=f"the connection to {host}", retry=host not in _hosts_down)
        except Outage:
            _hosts_down.add(host)  # A thousand slides on a dead server must not each wait for it.
            raise
        except _Throttled as throttled:
            _hosts_down.discard(host)
            pause = max(1.0, waited if throttled.seconds is None else throttled.seconds)
            if waited + pause > LONGEST_THROTTLING:
                raise Unreachable(
                    f"{host} limits its requests, and would keep this slide waiting for over {LONGEST_THROTTLING} s. "
                    "Run again later, or with fewer --workers."
                ) from None
            _wait(pause)
            waited += pause
        else:
            _hosts_down.discard(host)
            return answer


def _wait(seconds: float) -> None:
    while seconds > 0:
        time.sleep(min(seconds, 1))
        seconds -= 1
        heartbeat()


def _explain(error: Exception, address: str) -> Exception:
    """Translate a storage's error into one that ends the slide, or into one that is waited out."""
    status = _status(error)
    kind = type(error).__name__
    cause = f"{status} {responses.get(status, '')}" if status else kind
    if not is_web(address) or type(error) is ConnectionError:
        cause = without_secrets(str(error)) or cause

    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return Missing(f"{address} does not exist. Check the address.")
    if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in kind:
        remedy = "its password or signature" if is_web(address) else "your credentials"
        if address.startswith("s3"):
            remedy += ", or set FSSPEC_S3_ANON=true for a public bucket"
        return Refused(f"access to {address} is refused ({cause}). Check the address and {remedy}.")
    retry_after = _retry_after(error)
    error_number = getattr(error, "errno", None)
    if status == 429 or (status == 503 and retry_after is not None) or error_number == errno.EBUSY:  # S3's SlowDown
        return _Throttled(retry_after)
    is_wrong_call = isinstance(error, ValueError | TypeError) or error_number == errno.EINVAL
    if is_wrong_call or PERMANENT_ERROR_CLASS.search(kind) or (0 < status < 500 and status != 408):
        return Unreachable(f"{address} cannot be fetched ({cause}). Check the address and the storage's settings.")
    return OSError(errno.ECONNRESET, cause)


def _status(error: Exception) -> int:
    """Return the HTTP status behind an error of aiohttp, gcsfs or s3fs, or 0."""
    status = getattr(error, "status", None) or getattr(error, "code", None)
    s3_answer = getattr(error.__cause__, "response", None)
    if isinstance(s3_answer, dict):
        status = s3_answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status if isinstance(status, int) and status >= 400 else 0


def _retry_after(error: Exception) -> float | None:
    """Return the seconds that a Retry-After header asks for. It holds a number or a date."""
    value = (getattr(error, "headers", None) or {}).get("Retry-After", "")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return None


@cache
def _storage(scheme: str) -> Any:
    import fsspec

    if is_web(scheme):
        import aiohttp

        configured = fsspec.config.conf.get("http", {}) | fsspec.config.conf.get("https", {})
        client = {
            "timeout": aiohttp.ClientTimeout(sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS),
            "trust_env": True,  # for proxies and ~/.netrc
            "requote_redirect_url": False,  # A redirect may be signed, and must be followed to the letter.
        }
        return fsspec.filesystem(
            scheme,
            encoded=True,
            client_kwargs=client | configured.get("client_kwargs", {}),
            headers=configured.get("headers", {}) | UNCOMPRESSED,
        )
    extra = "s3" if scheme == "s3" else "gcs"
    with needs_extra(extra, f"{scheme}://"):
        import_module(f"{extra}fs")
    return fsspec.filesystem(scheme, use_listings_cache=False)  # A replaced object must be noticed.
