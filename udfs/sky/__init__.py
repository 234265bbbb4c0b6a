"""The paper's sky search: finds very red point sources, such as brown dwarfs, in FITS images.

`find_red_sources` is the UDF. Its record is one field of sky: a FITS file with an image in each
band. The application first makes such records, from bands that lie in any files or records.
"""

import bz2
import gzip
import io
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sectorfs.errors import quoted
from sphered.api import (
    MAX_BUCKETS,
    BadInput,
    Job,
    Output,
    Segment,
    bucket_of,
    objects_in,
    write_object,
)
from udfs.sky.coordinates import TABLE_NAMES, SkyMap

Pixels = NDArray[np.float64]

COLUMNS = "ra\tdec\tx\ty\tmagnitude\tcolour\timage\n"
ROW = "{:.6f}\t{:.6f}\t{:.0f}\t{:.0f}\t{:.2f}\t{:.2f}\t{}\n"
INPUT_PER_BUCKET = 16 << 20
REACH = 5  # pixels from a source to the edge of its cut-out
RADII = np.hypot(*np.ogrid[-REACH : REACH + 1, -REACH : REACH + 1])
APERTURE, SURROUNDINGS = RADII <= 2.5, RADII >= 4.5
PEAK_SHARE = (0.09, 0.6)  # of a star's light in one pixel: a galaxy has less, a cosmic ray more
NANOMAGGY = 22.5  # the zero point of SDSS, for images that state no other
OTHER_ZERO_POINTS = ("MAGZPT", "MAGZERO", "PHOTZP", "PHOTZPT", "ZEROPT", "ZP")  # of varied meaning
BAND_IN_NAME = re.compile(r"(?<![^-_.])([ugrizyjhk])(?=(?:[-_.].*)?\.fits?\b)", re.IGNORECASE)
SAME_FIELD = ("NAXIS1", "NAXIS2", "CRVAL1", "CRVAL2", "CRPIX1", "CRPIX2")


class Image(NamedTuple):
    """One image from a FITS file."""

    name: str
    band: str
    header: Any
    pixels: NDArray[Any]
    tables: bytes = b""  # that its WCS refers to, as a FITS file

    @property
    def field(self) -> bytes:
        return repr([round(self.header.get(key, 0), 6) for key in SAME_FIELD]).encode()

    @property
    def sky(self) -> SkyMap:
        return SkyMap(self.name, self.header, self.tables)

    @property
    def zero_point(self) -> float:
        return float(self.header.get("MAGZP", NANOMAGGY))


def main(
    job: Job,
    blue: str,
    red: str,
    colour: float = 2.0,
    sigmas: float = 10.0,
    zero_points: dict[str, float] | None = None,
) -> None:
    if blue.lower() == red.lower():
        raise BadInput("'blue' and 'red' must name two bands, such as 'g' and 'i'")
    buckets = min(MAX_BUCKETS, 1 + job.input.size // INPUT_PER_BUCKET)
    # Plain and compressed files may be mixed, since the search unpacks its records itself.
    records = job.records or ("" if job.input.has_indexes else "file")
    fields = job.run(
        send_to_field,
        job.input,
        params={"bands": [blue, red], "zero_points": zero_points},
        records=records,
        buckets=buckets,
    )
    bands = {band for each in fields.results for band in each or ()}
    if not {blue.lower(), red.lower()} <= bands:
        raise BadInput(f"the input has the bands {sorted(bands)}, not both {blue!r} and {red!r}")
    params = {"blue": blue, "red": red, "colour": colour, "sigmas": sigmas}
    found = job.run(search_bucket, fields, params=params, records="file", final=True)
    job.publish(found, merge=True)


def send_to_field(
    segment: Segment, out: Output, bands: list[str], zero_points: dict[str, float] | None
) -> set[str]:
    seen = set()
    for record in segment:
        for image in placed_images(segment.name, record, bands, zero_points):
            seen.add(image.band)
            if image.band in map(str.lower, bands):
                write_object(out, image, bucket_of(image.field, out.buckets))
    return seen


def search_bucket(segment: Segment, out: Output, **params: Any) -> None:
    fields = defaultdict(list)
    for image in objects_in(segment.data):
        fields[image.field].append(image)
    if segment.number == 0:
        out.write(COLUMNS)
    for images in fields.values():
        search_field(images, out, **params)


def find_red_sources(
    segment: Segment,
    out: Output,
    blue: str,
    red: str,
    colour: float = 2.0,
    sigmas: float = 10.0,
    zero_points: dict[str, float] | None = None,
) -> None:
    for record in segment:
        images = placed_images(segment.name, record, [blue, red], zero_points)
        search_field(images, out, blue, red, colour, sigmas)


def placed_images(
    name: str, record: bytes, bands: list[str], zero_points: dict[str, float] | None = None
) -> list[Image]:
    """A record's images. One in any of `bands` must have a place on the sky and a zero point."""
    images = list(images_in(name, record))
    stated = {band.lower(): value for band, value in (zero_points or {}).items()}
    for image in images:
        if image.band in map(str.lower, bands):
            image.sky.require_known()
            if image.band in stated:
                image.header["MAGZP"] = float(stated[image.band])
            require_zero_point(image)
    return images


def require_zero_point(image: Image) -> None:
    """SDSS's does not hold for an image that shows another calibration."""
    unit = str(image.header.get("BUNIT", "")).strip()
    signs = [key for key in OTHER_ZERO_POINTS if key in image.header]
    if unit and not re.match(r"(?i)nanomagg|nmgy", unit):
        signs.append(f"the unit {unit!r}")
    if signs and "MAGZP" not in image.header:
        raise BadInput(
            f"{quoted(image.name)} has {signs[0]} and no MAGZP, so its magnitudes are unknown: "
            f"give the magnitude of one count, as zero_points = {{{image.band} = 25.0}}"
        )


def search_field(
    images: list[Image], out: Output, blue: str, red: str, colour: float, sigmas: float
) -> None:
    pair = [image for band in (blue, red) for image in images if image.band == band.lower()]
    if [image.band for image in pair] != [blue.lower(), red.lower()] or (
        pair[0].field != pair[1].field
        or not pair[1].sky.has_grid_of(pair[0].sky, pair[1].pixels.shape)
    ):
        raise BadInput(
            f"the field of {quoted(images[0].name)} has the bands {[each.band for each in images]}"
            f": it needs one {blue!r} and one {red!r} image, reprojected to the same pixels"
        )
    blues, reds = pair
    y, x = point_sources(reds.pixels, sigmas)
    magnitudes = reds.zero_point - 2.5 * np.log10(fluxes(reds.pixels, y, x))
    # What is unseen in blue is at least as red as the faintest light that would have shown.
    faintest = 2 * noise(blues.pixels) * math.sqrt(APERTURE.sum()) or np.finfo(float).tiny
    blue_fluxes = np.maximum(fluxes(blues.pixels, y, x), faintest)
    colours = blues.zero_point - 2.5 * np.log10(blue_fluxes) - magnitudes
    places = reds.sky.positions(x, y)
    rows = np.column_stack([places.ra.deg, places.dec.deg, x, y, magnitudes, colours])
    for row in rows[colours >= colour]:
        out.write(ROW.format(*row, reds.name))


def point_sources(pixels: Pixels, sigmas: float) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows and columns of the peaks that stand out from the noise and are shaped like stars."""
    level = noise(pixels)
    inner = pixels[REACH:-REACH, REACH:-REACH]
    y, x = np.add(np.nonzero(inner > np.nanmedian(pixels) + 3 * level), REACH)
    for dy, dx in np.argwhere((RADII <= 2.5) & (RADII > 0)) - REACH:
        beats = np.greater if (dy, dx) < (0, 0) else np.greater_equal  # one of two equal peaks
        is_peak = beats(pixels[y, x], pixels[y + dy, x + dx])
        y, x = y[is_peak], x[is_peak]
    light, peaks = fluxes(pixels, y, x), cutouts(pixels, y, x)[:, REACH, REACH]
    is_bright = light > sigmas * level * math.sqrt(APERTURE.sum())
    is_star = is_bright & (PEAK_SHARE[0] * light < peaks) & (peaks < PEAK_SHARE[1] * light)
    return y[is_star], x[is_star]


def fluxes(pixels: Pixels, y: NDArray[np.intp], x: NDArray[np.intp]) -> Pixels:
    light: Pixels = cutouts(pixels, y, x)[:, APERTURE].sum(axis=1)
    return light


def cutouts(pixels: Pixels, y: NDArray[np.intp], x: NDArray[np.intp]) -> Pixels:
    """The pixels around each place, less its own sky."""
    around = sliding_window_view(pixels, RADII.shape)[y - REACH, x - REACH]
    above_sky: Pixels = around - np.median(around[:, SURROUNDINGS], axis=1)[:, None, None]
    return above_sky


def noise(pixels: Pixels) -> float:
    """A pixel's standard deviation, from median differences, which stars hardly sway."""
    return float(np.nanmedian(np.abs(pixels[:, 3:] - pixels[:, :-3]))) * 1.4826 / math.sqrt(2)


def images_in(name: str, record: bytes) -> Iterator[Image]:
    try:
        from astropy.io import fits
    except ImportError:
        raise BadInput("the sky search needs astropy: install sector-sphere[sky]") from None
    try:
        if record.startswith((b"BZh", b"\x1f\x8b")):
            record = bz2.decompress(record) if record[:1] == b"B" else gzip.decompress(record)
        file = fits.open(io.BytesIO(record))
        tables = io.BytesIO()
        if extensions := [unit for unit in file if unit.name in TABLE_NAMES]:
            fits.HDUList([fits.PrimaryHDU(), *extensions]).writeto(tables, output_verify="ignore")
        units = [
            (unit.header, unit.data) for unit in file if unit.is_image and unit not in extensions
        ]
    except (OSError, EOFError, ValueError, TypeError, zlib.error) as error:
        raise BadInput(f"{quoted(name)} holds something that is not FITS: {error}") from None
    planes = [
        (h, d) for h, d in units if d is not None and d.ndim == 2 and min(d.shape) > 2 * REACH
    ]
    if not planes:
        raise BadInput(f"{quoted(name)} has a record with no two-dimensional image")
    # A reprojected image often has the header of another band, so its name counts for more.
    named = BAND_IN_NAME.findall(name.rpartition("/")[2]) if len(planes) == 1 else []
    for header, data in planes:
        stated = header.get("FILTER") or header.get("BAND") or header.get("EXTNAME", "")
        band = named[0] if len(named) == 1 else stated
        yield Image(
            name, str(band).strip().lower(), header, data.astype(np.float32), tables.getvalue()
        )
