"""What a file's name says about it: whether it may be a slide, and the slide's id."""

from wsi_pipeline.stages.slides.remote.location import Location, Remote

SLIDE_FILES = (
    ".ome.tiff", ".ome.tif", ".ome.btf", ".svs", ".tiff", ".tif", ".btf", ".ndpi", ".mrxs", ".scn", ".bif", ".vms",
    ".vmu", ".svslide", ".czi", ".avs", ".qptiff", ".dcm",
)  # fmt: skip
PICTURES = (".png", ".jpg", ".jpeg")
ZARR = (".ome.zarr", ".zarr")
UNSUPPORTED = (".isyntax", ".i2syntax", ".vsi", ".kfb", ".sdpc", ".lif", ".nd2", ".mds", ".tmap", ".jp2")
ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar", ".ozx")
UNFINISHED = (
    ".crdownload", ".part", ".partial", ".download", ".opdownload", ".filepart", ".incomplete", ".aria2", ".tmp",
    ".temp", "_.gstmp", ".!qb", ".!ut", ".aspx", ".aspera-ckpt",
)  # fmt: skip
NEVER_SLIDES = (
    ".csv", ".tsv", ".txt", ".xls", ".xlsx", ".ods", ".parquet", ".csv.gz", ".tsv.gz", ".json", ".geojson", ".xml",
    ".toml", ".yaml", ".yml", ".ini", ".md", ".pdf", ".doc", ".docx", ".pptx", ".html", ".log", ".py", ".ipynb", ".sh",
    ".md5", ".sha256", ".parcel", ".ndpa", ".qpdata", ".qpproj", ".h5", ".pt", ".pth", ".npy", ".npz", ".safetensors",
    "thumbs.db", ".dat", ".opt", ".ngr",
)  # fmt: skip


def has_extension(path: Location, extensions: str | tuple[str, ...]) -> bool:
    return path.name.lower().endswith(extensions)


def slide_id(path: Location) -> str:
    """Return a file's name without its extension, which may have two parts, like `.ome.tif`."""
    extension = next((known for known in SLIDE_FILES + ZARR if has_extension(path, known)), path.suffix)
    return path.name[: len(path.name) - len(extension)]


def is_zarr(path: Location) -> bool:
    return has_extension(path, ZARR)


def is_folder(path: Location) -> bool:
    """Tell whether a path is a folder. For a remote slide its name settles that, which saves a request."""
    if isinstance(path, Remote) and has_extension(path, SLIDE_FILES + PICTURES + ZARR):
        return is_zarr(path)
    return path.is_dir()
