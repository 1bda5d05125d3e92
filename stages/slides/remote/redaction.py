"""Taking the secrets out of addresses: a user and password before the host, and a signed query after the path."""

import re

_SCHEME = r"\b(?:[a-z][a-z0-9]*://|(?:https?|s3|gs):/)"  # pathlib turns two slashes into one
# What follows a colon and is no port. It may hold slashes, or have been cut short.
_PASSWORD = r"[^/@\s:\[]*:(?!\d+(?:[/?\s]|\W*$))(?:\S*?@(?:[^/?#\s]*@)?|\S*)"
_USER = re.compile(rf"({_SCHEME})(?:[^/?#\s]*@|{_PASSWORD})", re.IGNORECASE)
_WEB_QUERY = re.compile(r"(\bhttps?:/[^?#\s]*)[?#]\S+", re.IGNORECASE)
_ANY_QUERY = re.compile(rf"({_SCHEME}[^?\n]*)\?\S*=\S*", re.IGNORECASE)  # In a bucket, a bare ? is a pattern.


def without_secrets(text: str) -> str:
    """Return the text with every address in it cut down to its scheme, host and path."""
    for secret in (_USER, _WEB_QUERY, _ANY_QUERY):
        text = secret.sub(r"\1", text)
    return text
