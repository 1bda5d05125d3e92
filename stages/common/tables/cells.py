"""What one cell means: its text, its number, or no value."""

import math
import re
from functools import lru_cache

# What databases, R, pandas and spreadsheets write for "no value".
_MISSING = re.compile(
    r"|n/?a|n\.a\.|nan|null|<na>|#n/a|#(value|ref|num|null|div/0)!|#name\?|\\n|'?-{1,3}|[–—.?]|not (reported|available)"
    r"|\[(not [a-z ]+|unknown|discrepancy|pending)\]",
    re.IGNORECASE,
)
# What people write for it. They are missing too, unless a user says that one is a class.
_NOT_KNOWN = re.compile(
    r"unknown|unk|missing|n[./]?d\.?|pending|no (data|result|value|information)|un(available|specified|tested)"
    r"|not[ _-]?(known|applicable|available|reported|recorded|specified|evaluated|assessed|determined|done|tested"
    r"|performed)",
    re.IGNORECASE,
)
# GDC's clinical.tsv puts the name of a part of its data model before each column's name.
_GDC_PART = re.compile(r"(cases|project|demographic|diagnoses|treatments|followups|exposures|pathologydetails)\.")
_SEPARATORS = str.maketrans("", "", " \t\r\n\xa0_-")

PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)


def is_missing(cell: str) -> bool:
    """Tell whether a cell is one of the usual spellings of "no value"."""
    return _MISSING.fullmatch(cell) is not None


def is_not_known(cell: str) -> bool:
    """Tell whether a cell is missing, or says in words that the value is not known."""
    return is_missing(cell) or _NOT_KNOWN.fullmatch(cell) is not None


@lru_cache(maxsize=1 << 16)  # Equal cells then share one string, which is most of a wide table's memory.
def trimmed(cell: str) -> str:
    """Drop the spaces and invisible characters around a cell."""
    return cell.strip().strip("\ufeff\u200b\0").strip()


def as_text(value: object) -> str:
    """Write a typed value as a CSV file would have it. A column with gaps is often stored as floats: 7.0 is 7."""
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return trimmed(value.decode() if isinstance(value, bytes) else str(value))


def header_key(name: str) -> str:
    """Return what is left of a column's name without letter case, word separators and a comment mark."""
    return name.casefold().translate(_SEPARATORS).lstrip("#") or name


def short_key(key: str) -> str:
    """Return the key that a column has in GDC's tables without prefixes. Any other key stays as it is."""
    if key == "cases.submitterid":
        return "casesubmitterid"
    prefix = _GDC_PART.match(key)
    return key[prefix.end() :] if prefix else key


def as_number(cell: str, decimal: str) -> float | None:
    """Read a number with this decimal mark, and any thousands separators. Return None if it is none."""
    text = cell.replace("−", "-")
    thousands = r"[\s'’,]" if decimal == "." else r"[\s'’.]"
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({thousands}\d{{3}})+([{decimal}]\d*)?", text):
        text = re.sub(thousands, "", text)
    if decimal == ",":
        text = text.translate(str.maketrans(",.", ".,"))
    return float(text) if PLAIN_NUMBER.fullmatch(text) and math.isfinite(float(text)) else None
