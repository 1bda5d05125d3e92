"""Matching the names in a table to slides and patients, however they were spelt or saved."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable

from wsi_pipeline.stages.common.errors import UsageError, listing

_EXTENSIONS = re.compile(
    r"(\.(svs|ome|tiff?|tf[28]|btf|qptiff|ndpi|mrxs|scn|bif|vms|vmu|svslide|dcm|czi|vsi|isyntax|avs"
    r"|png|jpe?g|h5|hdf5|pt|pth|npy|zarr))+/?$",
    re.IGNORECASE,
)
_TCGA = re.compile(r"(?<![0-9A-Z])TCGA-[0-9A-Z]{2}-[0-9A-Z]{4}(?![0-9A-Z])", re.IGNORECASE)
_CPTAC_OR_GTEX = re.compile(
    r"(?<![0-9A-Z])(C3[LN]-\d{5}|\d\d(BR|CO|OV)\d{3}|GTEX-[0-9A-Z]{4,5})(?![0-9A-Z])", re.IGNORECASE
)
_TCGA_SAMPLE_LENGTH = len("TCGA-AA-0001-01")


def tcga_patient(name: str) -> str | None:
    """Return the patient that a TCGA barcode names, or None for any other name."""
    match = _TCGA.search(name)
    return match.group().upper() if match else None


def barcode_patient(name: str) -> str | None:
    """Return the patient that an id of TCGA, CPTAC or GTEx names, or None for any other name."""
    match = _TCGA.search(name) or _CPTAC_OR_GTEX.search(name)
    return match.group().upper() if match else None


def bare_name(name: str) -> str:
    """Drop a file's folders and its slide or feature extension. Other dots stay, as does the slash in 1234/21."""
    if not _EXTENSIONS.search(name) and not name.startswith("/"):
        return name
    return re.split(r"[/\\]", _EXTENSIONS.sub("", name))[-1]


def folded(name: str) -> str:
    """Return a form that ignores letter case, repeated spaces and how accents and wide letters are encoded."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def whole_number(name: str) -> str:
    """Write 100.0 and 100,0 as 100. One empty cell makes pandas save a whole column of integers that way."""
    return re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", name)


def loose_id(name: str) -> str:
    """Return what all likely spellings of an id share: P-007, p7 and P 7 give the same, as do 007 and 7.0."""
    words = re.findall(r"\d+|[^\W\d_]+", folded(whole_number(bare_name(name))))
    return " ".join(word.lstrip("0") or "0" for word in words) or name


def natural_order(name: str) -> tuple[float, list[str | int], str]:
    """Sort numbers by value, then text with the numbers inside it by value: 2, 10, G2, G10."""
    value = float(name) if re.fullmatch(r"[+-]?\d+(\.\d+)?", name) else float("inf")
    parts = re.split(r"(\d+)", name.casefold())
    return value, [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def match_slides(names: Iterable[str], slide_ids: Iterable[str], source: str) -> dict[str, str]:
    """Map each name to the slide that it means, leaving out those that mean none. `source` is named in an error."""
    slides = set(slide_ids)
    names = set(names)
    matches = {name: name for name in names & slides}
    matches |= {name: bare_name(name) for name in names - slides if bare_name(name) in slides}
    # A slide that the table spells exactly is never also given to a near spelling.
    unclaimed = slides - set(matches.values())
    matches |= _match_by(lambda name: folded(bare_name(name)), names - matches.keys(), unclaimed, source)

    # A spreadsheet takes an id of digits for a number, which loses zeros but never adds any.
    numbers = {name for name in names - matches.keys() if re.fullmatch(r"0|[1-9]\d*", whole_number(name))}
    return matches | _match_by(_without_zeros, numbers, slides - set(matches.values()), source)


def match_patients(names: Iterable[str], patients: Iterable[str], source: str) -> dict[str, str]:
    """Map each name to the patient that it means, leaving out those that mean none."""
    known = set(patients)
    names = set(names)
    matches = {name: name for name in names & known}
    matches |= _match_by(lambda name: folded(whole_number(name)), names - known, known, source)
    return matches | _match_by(_without_zeros, names - matches.keys(), known - set(matches.values()), source)


def owners_by_prefix(patients: Iterable[str], slide_ids: Iterable[str], source: str) -> dict[str, str]:
    """Map each slide to the patient whose id begins its name and ends at a separator."""
    beginnings = {slide: _beginnings(slide) for slide in sorted(slide_ids)}
    possible = {beginning for found in beginnings.values() for beginning in found}
    by_folded = {folded(patient): patient for patient in patients}
    patient_at = {beginning: by_folded[name] for name, beginning in match_patients(by_folded, possible, source).items()}
    owners = {}
    for slide, found in beginnings.items():
        claims = [patient_at[beginning] for beginning in found if beginning in patient_at]
        if len(claims) > 1 and not tcga_patient(slide):
            raise UsageError(
                f"{source}: slide {slide} could belong to patient {' or '.join(claims)}. "
                "Add a column of slide names and give it as --slide-column, or use --patient-pattern."
            )
        if claims:
            owners[slide] = claims[-1]  # A TCGA sample says more than its patient does.
    return owners


def _beginnings(slide: str) -> list[str]:
    name = folded(slide)
    ends = {position for position, character in enumerate(name) if not character.isalnum()} | {len(name)}
    if _TCGA.match(name):
        ends.add(min(_TCGA_SAMPLE_LENGTH, len(name)))
    return [name[:end] for end in sorted(ends) if end]


def _without_zeros(name: str) -> str:
    number = whole_number(name)
    return number.lstrip("0") if number.isdigit() else name


def _match_by(key: Callable[[str], str], names: set[str], known: set[str], source: str) -> dict[str, str]:
    by_key = defaultdict(list)
    for candidate in sorted(known):
        by_key[key(candidate)].append(candidate)
    matches = {}
    for name in sorted(names):
        candidates = by_key.get(key(name), [])
        if len(candidates) > 1:
            raise UsageError(f"{source}: '{name}' could mean any of {listing(candidates)}. Spell it exactly.")
        if candidates:
            matches[name] = candidates[0]
    return matches
