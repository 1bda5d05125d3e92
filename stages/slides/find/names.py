"""What a file's name says about it."""

from wsi_pipeline.stages.slides.remote.location import Location, Remote

SLIDE_FILES = (
    ".ome.tiff", ".ome.tif", ".ome.btf", ".svs", ".tiff", ".tif", ".btf", ".ndpi", ".mrxs", ".scn", ".bif", ".vms",
    ".vmu", ".svslide", ".czi", ".avs", ".qptiff", ".dcm",
)  # fmt: skip
PICTURES = (".png", ".jpg", ".jpeg")
ZARR = (".ome.zarr", ".zarr")
UNSUPPORTED = (".isyntax", ".i2syntax", ".vsi", ".kfb", ".sdpc", ".lif", ".nd2", ".mds", ".tmap", ".jp2")
ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar", ".ozx")
NEVER_SLIDES = (
    ".csv", ".tsv", ".txt", ".xls", ".xlsx", ".ods", ".parquet", ".csv.gz", ".tsv.gz", ".json", ".geojson", ".xml",
    ".toml", ".yaml", ".yml", ".ini", ".md", ".pdf", ".doc", ".docx", ".pptx", ".html", ".log", ".py", ".ipynb", ".sh",
    ".md5", ".sha256", ".parcel", ".ndpa", ".qpdata", ".qpproj", ".h5", ".pt", ".pth", ".npy", ".npz", ".safetensors",
    "thumbs.db", ".dat", ".opt", ".ngr",
)  # fmt: skip


def ends(path: Location, extensions: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(extensions)


def slide_id(path: Location) -> str:
    extension = next((known for known in SLIDE_FILES + ZARR if ends(path, (known,))), path.suffix)
    return path.name[: len(path.name) - len(extension)]


def is_folder(path: Location) -> bool:
    """Spare a remote slide the request, where its name settles it."""
    if isinstance(path, Remote) and ends(path, SLIDE_FILES + PICTURES + ZARR):
        return ends(path, ZARR)
    return path.is_dir()
