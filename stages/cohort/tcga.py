"""What a TCGA barcode says about a slide's hospital and tissue, which a table of patients may not."""

import re
from collections.abc import Iterable

from wsi_pipeline.stages.cohort.identifiers import tcga_patient
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.errors import listing

# After the patient come the sample's type, of which 10 to 19 are normal tissue, its portion, and the kind of slide.
_NORMAL_TISSUE = re.compile(r"TCGA-\w\w-\w{4}-1\d", re.IGNORECASE)
_KIND_OF_SLIDE = re.compile(r"TCGA-\w\w-\w{4}-\d\d\w?-\d\d-(DX|TS|BS|MS)", re.IGNORECASE)


def tcga_site(names: Iterable[str]) -> str | None:
    """Return the code of the tissue source site, from the first of these ids that is a barcode."""
    barcode = next(filter(None, map(tcga_patient, names)), None)
    return barcode.split("-")[1] if barcode else None


def site_of(sample: Sample) -> str | None:
    """Return a bag's hospital: that of `--site-column`, or else that of its barcode."""
    return sample.site or tcga_site((sample.patient, *sample.slides))


def is_normal_tissue(slide: str) -> bool:
    return _NORMAL_TISSUE.search(slide) is not None


def frozen_warning(slides: Iterable[str]) -> str | None:
    """Return a warning if frozen sections are used beside diagnostic slides, from which they look very different."""
    kinds = {slide: match[1].upper() for slide in slides if (match := _KIND_OF_SLIDE.search(slide))}
    frozen = sorted(slide for slide, kind in kinds.items() if kind != "DX")
    if not frozen or len(frozen) == len(kinds):
        return None
    return (
        f"{len(frozen)} frozen sections are used beside {len(kinds) - len(frozen)} diagnostic slides, and a model can "
        f"score by telling them apart: {listing(frozen)}. --exclude-slides leaves them out."
    )
