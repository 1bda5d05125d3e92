"""A viewer's server and its client, and slides whose tissue lies at a known place."""

import json
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import urlencode

import imagecodecs
import numpy as np
import tifffile
from fixtures import tissue_pixels

from wsi_pipeline.settings.config import load_settings
from wsi_pipeline.viewer.server import serving

HOSTILE = "<img src=x onerror=alert(1)> 50% #1?&"
TISSUE = {"far": (11264, 7168, 1024), "offset": (5120, 2560, 512)}
"""The level-0 corner and the side of each slide's square of tissue, which is 2 × 2 tiles."""
LEICA = """<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection name="c" sizeX="3000000" sizeY="2000000"><barcode>YQ==</barcode><image name="i">
<pixels sizeX="1700" sizeY="1200"><dimension sizeX="1700" sizeY="1200" r="0" ifd="0"/></pixels>
<view sizeX="850000" sizeY="600000" offsetX="2000000" offsetY="1000000"/><scanSettings>
<objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>
</scanSettings></image></collection></scn>"""


def stained(side):
    return tissue_pixels(2048, 2048, dark=0.6)[512 : 512 + side, 512 : 512 + side] // 4 * 3


def write_far_slide(path):
    """A ×40 slide with tissue in its far corner, levels that do not divide it evenly, and a green label and macro."""
    (x, y, side), width, height = TISSUE["far"], 12341, 8229
    tissue, glass = stained(side), np.full((256, 256, 3), 255, np.uint8)

    def tiles(by):
        for top in range(0, height // by, 256):
            for left in range(0, width // by, 256):
                rows, columns = (np.arange(start, start + 256) * by - at for start, at in ((top, y), (left, x)))
                inside = np.ix_((rows >= 0) & (rows < side), (columns >= 0) & (columns < side))
                if inside[0].size and inside[1].size:
                    tile = np.full((256, 256, 3), 255, np.uint8)
                    tile[inside] = tissue[rows[inside[0]], columns[inside[1]]]
                    yield tile
                else:
                    yield glass

    header, green = "Aperio Image Library v12\n", np.full((300, 400, 3), (0, 255, 0), np.uint8)
    coded_glass = imagecodecs.zlib_encode(glass)
    with tifffile.TiffWriter(path) as tiff:
        for by in (1, 4, 16):
            tiff.write(
                (coded_glass if tile is glass else imagecodecs.zlib_encode(tile) for tile in tiles(by)),
                shape=(height // by, width // by, 3),
                dtype="uint8",
                tile=(256, 256),
                compression="zlib",
                description=f"{header}|AppMag = 40|MPP = 0.25",
                metadata=None,
            )
            if by == 1:
                tiff.write(glass, description=header, metadata=None)
        for name, kind in (("label", 1), ("macro", 9)):
            tiff.write(green, description=f"{header}{name} 400x300", subfiletype=kind, metadata=None)


def write_offset_slide(path):
    """A slide whose scanned area begins at (4000, 2000)."""
    (x, y, side), pixels = TISSUE["offset"], np.full((1200, 1700, 3), 255, np.uint8)
    pixels[y - 2000 :, x - 4000 :][:side, :side] = stained(side)
    scale = {"resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(path, pixels, tile=(256, 256), compression="jpeg", description=LEICA, metadata=None, **scale)


def serve(out, slides=None, token=True, **flags):
    return serving(load_settings([], None, {"out": out, **flags}), token=token, slide_folder=slides)


def visit(page, address, **state):
    page.goto("about:blank")
    page.goto(f"{address}#{urlencode(state)}")


def on_screen(page, at, x, y):
    """Return where a level-0 point is in the stage, when the address has this `at`."""
    box = page.locator(".stage").bounding_box()
    scale = box["width"] / at[2]
    return np.array([(x - at[0]) * scale + box["width"] / 2, (y - at[1]) * scale + box["height"] / 2])


class Answer(NamedTuple):
    status: int
    content: bytes
    headers: dict

    @property
    def json(self):
        return json.loads(self.content)


def ask(address, path, method="GET", body=None, **headers):
    """Send the path as it is written, with the token unless `Authorization` is given."""
    connection = HTTPConnection("127.0.0.1", address.port)
    headers = {"Authorization": f"token {address.token}", "Content-Type": "application/json"} | headers
    connection.request(method, path, None if body is None else json.dumps(body), headers)
    response = connection.getresponse()
    answer = Answer(response.status, response.read(), dict(response.headers))
    connection.close()
    return answer
