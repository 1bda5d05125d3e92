"""Writing slides in the formats that labs keep."""

import json

import numpy as np
import pydicom
import simplejpeg
import tifffile
import zarr
from pydicom import encaps, uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.pixels import convert_color_space

from wsi_pipeline.stages.slides.formats.codecs import shrink

LOSSLESS = {"tile": (256, 256), "compression": "zlib", "compressionargs": {"level": 1}, "photometric": "rgb"}


def write_ome(path, *images, levels=0):
    """Each image is its pixels, its name and its resolution, and perhaps options of tifffile's."""
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for pixels, name, mpp, *options in images:
            facts = {"axes": "YXS"[: pixels.ndim]} | ({"Name": name} if name else {})
            facts |= {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            tiff.write(pixels, subifds=levels or None, metadata=facts, **LOSSLESS | dict(*options))
            for level in range(1, levels + 1):
                tiff.write(shrink(pixels, 2**level), subfiletype=1, **LOSSLESS)
    return path


def write_leica(path, *images):
    """Each image is its pixels, nanometres a pixel, corner in nanometres and objective, on glass of 4 × 3 mm."""
    xml = ""
    for index, (pixels, nanometres, (x, y), power) in enumerate(images):
        sizes = [f'sizeX="{pixels.shape[1] // by}" sizeY="{pixels.shape[0] // by}"' for by in (1, 4)]
        planes = "".join(f'<dimension {size} r="{r}" ifd="{2 * index + r}"/>' for r, size in enumerate(sizes))
        xml += f"""<image name="{index}"><pixels {sizes[0]}>{planes}</pixels>
        <view sizeX="{pixels.shape[1] * nanometres}" sizeY="{pixels.shape[0] * nanometres}"
        offsetX="{x}" offsetY="{y}"/>
        <scanSettings><objectiveSettings><objective>{power}</objective></objectiveSettings><illuminationSettings>
        <illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings></image>"""
    xml = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection name="c" sizeX="4000000" sizeY="3000000">{xml}</collection></scn>"""
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for index, page in enumerate(shrink(image[0], by) for image in images for by in (1, 4)):
            tiff.write(
                page,
                description=None if index else xml,
                metadata=None,
                resolution=(2e4, 2e4),
                resolutionunit=3,
                **LOSSLESS,
            )
    return path


def write_zarr(path, pixels, version="0.4", axes="tczyx", unit="micrometer", colours=(), scale=0.5, **layout):
    group, sizes = zarr.open_group(path, mode="w", zarr_format=3 if version == "0.5" else 2), {"x": 256, "y": 256}
    levels = []
    for level in range(2):
        planes = shrink(pixels, 2**level).transpose([*map("yxc".index, filter("yxc".count, axes))])
        planes = planes[tuple(slice(None) if axis in "yxc" else None for axis in axes)]
        chunks = tuple(sizes.get(axis, 1) for axis in axes)
        group.create_array(f"s{level}", data=planes, chunks=chunks, **layout)
        scales = [scale * 2**level if axis in sizes else 1 for axis in axes]
        levels.append({"path": f"s{level}", "coordinateTransformations": [{"type": "scale", "scale": scales}]})
    named = [{"name": axis} | ({"unit": unit} if unit and axis in sizes else {}) for axis in axes]
    facts = {
        "multiscales": [{"axes": named, "datasets": levels}],
        "omero": {"channels": [{"color": c} for c in colours]},
    }
    group.attrs.update({"ome": facts | {"version": version}} if version == "0.5" else facts)
    return path


def write_converted_zarr(path, **images):
    """As bioformats2raw does: numbered images, whose names are in OME-XML."""
    for index, pixels in enumerate(images.values()):
        write_zarr(path / str(index), pixels)
    (path / "OME").mkdir()
    names = "".join(f'<Image Name="{name}"><Pixels/></Image>' for name in images)
    (path / "OME/METADATA.ome.xml").write_text(f'<OME xmlns="urn:ome">{names}</OME>')
    (path / ".zattrs").write_text(json.dumps({"bioformats2raw.layout": 3}))
    return path


def write_dicom(path, pixels, mpp=0.5, jpeg=True, kind="VOLUME", only=None, encode=None, **tags):
    """Write one level in YBR_FULL, in frames of 128 pixels. `only` lists the corners of a sparse one.

    `encode` compresses a frame in another way, and `tags` replace the header's.
    """
    height, width = pixels.shape[:2]
    padded = np.pad(pixels, ((0, 128), (0, 128), (0, 0)))
    corners = only or [(x, y) for y in range(0, height, 128) for x in range(0, width, 128)]
    frames = [np.ascontiguousarray(padded[y : y + 128, x : x + 128]) for x, y in corners]

    def item(**values):
        (made := Dataset()).update(values)
        return made

    header = item(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage, SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID="1.2.3",
        ImageType=["ORIGINAL", "PRIMARY", kind, "NONE"], Rows=128, Columns=128, NumberOfFrames=len(frames),
        TotalPixelMatrixColumns=width, TotalPixelMatrixRows=height, SamplesPerPixel=3, PlanarConfiguration=0,
        BitsAllocated=8, BitsStored=8, HighBit=7, PixelRepresentation=0, PhotometricInterpretation="YBR_FULL",
        SharedFunctionalGroupsSequence=[item(PixelMeasuresSequence=[item(PixelSpacing=[mpp / 1000] * 2)])],
    )  # fmt: skip
    if only:
        spots = [
            item(ColumnPositionInTotalImagePixelMatrix=x + 1, RowPositionInTotalImagePixelMatrix=y + 1) for x, y in only
        ]
        header.PerFrameFunctionalGroupsSequence = [item(PlanePositionSlideSequence=[spot]) for spot in spots]
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit if jpeg else uid.ExplicitVRLittleEndian
    header.update(tags)
    if encode:
        encoded = [bytes(encode(frame)) for frame in frames]
        header.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit if encoded[0][1] == 0xD8 else uid.JPEG2000
        header.PixelData = encaps.encapsulate(encoded)
        header.DimensionOrganizationType = "TILED_FULL"
    elif jpeg:
        header.PixelData = encaps.encapsulate([simplejpeg.encode_jpeg(frame, 95) for frame in frames], has_bot=False)
    else:
        header.PixelData = convert_color_space(np.stack(frames), "RGB", "YBR_FULL").tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, header, enforce_file_format=True)
    return path


def write_czi(path, scenes, planes=1):
    """`scenes` has the pixels at each corner on the glass."""
    from pylibCZIrw import czi

    with czi.create_czi(str(path)) as file:
        for index, (corner, pixels) in enumerate(scenes.items()):
            for z in range(planes):
                file.write(np.ascontiguousarray(pixels[..., ::-1]), location=corner, scene=index, plane={"Z": z})
        file.write_metadata(scale_x=0.5e-6, scale_y=0.5e-6)
    return path


def whole(slide, level=0):
    return slide.read(level, 0, 0, slide.levels[level].width, slide.levels[level].height)


def apart(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b).mean()
