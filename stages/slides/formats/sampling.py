"""Names that have moved to `find.sampling` and `upgrade.misread`, until their last callers follow."""

from wsi_pipeline.stages.slides.find.finding import SlideFile
from wsi_pipeline.stages.slides.find.sampling import sample_files

__all__ = ["is_more_than_its_first_image", "sample_files"]


def is_more_than_its_first_image(slide: SlideFile) -> bool:
    """Tell whether taking the file's first image for the slide would miss a scan. Only headers are read."""
    from wsi_pipeline.stages.slides.find.dicom_series import scan_sizes
    from wsi_pipeline.stages.slides.find.names import has_extension
    from wsi_pipeline.stages.slides.formats.ome import ome_images
    from wsi_pipeline.stages.slides.formats.opening import _unless_malformed
    from wsi_pipeline.stages.slides.formats.scans import choose_scans
    from wsi_pipeline.stages.slides.formats.tiff_file import parse_tiff
    from wsi_pipeline.stages.slides.formats.tiff_images import tiff_images
    from wsi_pipeline.stages.slides.formats.tiff_reader import has_one_scan
    from wsi_pipeline.stages.slides.remote.byte_files import open_bytes

    if slide.parts:
        return len(scan_sizes(slide.parts)) > 1
    if has_extension(slide.path, (".tif", ".tiff", ".btf", ".qptiff", ".tf2", ".tf8")):
        with _unless_malformed(), open_bytes(slide.path) as file, parse_tiff(file, slide.path.name) as tiff:
            if has_one_scan(tiff) or tiff.is_scn:
                return False
            if tiff.ome_metadata and tiff.series[0].kind != "ome" and len(ome_images(tiff.ome_metadata)) > 1:
                return True
            return [scan.number for scan in choose_scans(tiff_images(tiff, file)).scans] != [1]
    return False
