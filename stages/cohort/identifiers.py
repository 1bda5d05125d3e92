"""Matching the names in a table to slides and patients."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable

from wsi_pipeline.stages.common.errors import UsageError, listing

_EXTENSIONS = re.compile(
    r"(\.(svs|ome\.tiff?|ome\.btf|tiff?|btf|qptiff|ndpi|mrxs|scn|bif|vms|vmu|svslide|dcm|czi|vsi|isyntax|avs"
    r"|png|jpe?g|h5|hdf5|pt|pth|npy|zarr))+$",
    re.IGNORECASE,
)
_BARCODE = re.compile(r"TCGA-[0-9A-Z]{2}-[0-9A-Z]{4}(?![0-9A-Z])", re.IGNORECASE)


def tcga_patient(name: str) -> str | None:
    """Return the patient that a TCGA barcode names, or None for any other name."""
    match = _BARCODE.match(name)
    return match.group().upper() if match else None


def bare_name(name: str) -> str:
    """Drop a file's folders and its slide or feature extension. Other dots stay, as does the slash in 1234/21."""
    if not _EXTENSIONS.search(name) and not name.startswith("/"):
        return name
    return _EXTENSIONS.sub("", re.split(r"[/\\]", name)[-1])


def folded(name: str) -> str:
    """Return a form that ignores letter case, repeated spaces and how accents and wide letters are encoded."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def natural_order(name: str) -> tuple[float, list[str | int], str]:
    """Sort numbers by value, then text with the numbers inside it by value: 2, 10, G2, G10."""
    value = float(name) if re.fullmatch(r"[+-]?\d+(\.\d+)?", name) else float("inf")
    parts = re.split(r"(\d+)", name.casefold())
    return value, [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def match_slides(names: Iterable[str], slide_ids: Iterable[str], source: str) -> dict[str, str]:
    """Map each name to the slide it means, leaving out those that mean none."""
    slides = set(slide_ids)
    names = set(names)
    matches = {name: name for name in names & slides}
    matches |= {name: bare_name(name) for name in names - slides if bare_name(name) in slides}
    # A slide that the table spells exactly is never also given to a near spelling.
    unclaimed = slides - set(matches.values())
    return matches | _match_loosely(names - set(matches), unclaimed, lambda name: folded(bare_name(name)), source)


def match_patients(names: Iterable[str], patients: Iterable[str], source: str) -> dict[str, str]:
    """Map each name to the patient it means, leaving out those that mean none."""
    known = set(patients)
    names = set(names)
    return {name: name for name in names & known} | _match_loosely(names - known, known, folded, source)


def owners_by_prefix(patients: Iterable[str], slide_ids: Iterable[str], source: str) -> dict[str, str]:
    """Map each slide to the patient whose id begins its name and ends at a separator."""
    by_folded = {folded(patient): patient for patient in patients}
    owners = {}
    for slide in sorted(slide_ids):
        name = folded(slide)
        ends = [position for position, character in enumerate(name) if not character.isalnum()] + [len(name)]
        claims = [by_folded[name[:end]] for end in ends if name[:end] in by_folded]
        if len(claims) > 1:
            raise UsageError(
                f"{source}: slide {slide} could belong to patient {' or '.join(claims)}. "
                "Add a column of slide names and give it as --slide-column."
            )
        if claims:
            owners[slide] = claims[0]
    return owners


def _match_loosely(names: set[str], known: set[str], key: Callable[[str], str], source: str) -> dict[str, str]:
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
