"""From an image's pixels to ICRS, through all of its world coordinate system (WCS)."""

import io
import re
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sectorfs.errors import quoted
from sphered.api import BadInput

# Extensions that hold distortions and coordinate tables, to which an image's header refers.
TABLE_NAMES = ("WCSDVARR", "D2IMARR", "WCS-TAB", "WCS-TABLE")
_SCALE = re.compile(r"CDELT\d|(CD|PC)0*\d_?0*\d|PLTSCALE")


class SkyMap:
    """`tables` is a FITS file with the extensions that the header may refer to."""

    def __init__(self, name: str, header: Any, tables: bytes = b"") -> None:
        from astropy.io import fits
        from astropy.wcs import WCS

        self._name = name
        is_sip = str(header.get("CTYPE1")).endswith("-SIP")
        if "A_ORDER" in header and not is_sip and "PV1_1" not in header:
            raise self._refusal(
                "has SIP coefficients that its CTYPE does not call for: add -SIP to CTYPE1 and "
                "CTYPE2, or remove the coefficients if the image is already corrected"
            )
        try:
            with warnings.catch_warnings(action="ignore"):  # of old keywords, which astropy mends
                self._wcs = WCS(header, fits.open(io.BytesIO(tables)) if tables else None, naxis=2)
                self._wcs.wcs.set()
        except (ValueError, KeyError, MemoryError) as error:
            raise self._refusal(f"has a WCS that cannot be used: {error}") from None
        is_known = self._wcs.has_celestial and any(map(_SCALE.fullmatch, header))
        self._frame = self._find_frame() if is_known else None

    def require_known(self) -> None:
        if self._frame is None:
            raise self._refusal(
                "has no celestial WCS (CTYPE, CRVAL, CRPIX and CD or CDELT), so its sources have "
                "no place on the sky: solve its astrometry first"
            )

    def positions(self, x: ArrayLike, y: ArrayLike) -> Any:
        """A SkyCoord in ICRS, which is NaN where the WCS gives no place. Pixels count from 0."""
        from astropy.coordinates import SkyCoord

        if self._frame is None:
            return SkyCoord(np.nan * np.asarray(x), np.nan * np.asarray(y), unit="deg")
        world, axes = self._wcs.all_pix2world(x, y, 0), self._wcs.wcs
        return SkyCoord(world[axes.lng], world[axes.lat], unit="deg", frame=self._frame).icrs

    def has_grid_of(self, other: "SkyMap", shape: tuple[int, ...]) -> bool:
        """Whether both put the same pixels on the same sky, to within a pixel."""
        y, x = np.meshgrid(*(np.linspace(0, length - 1, 3) for length in shape))
        own = self.positions(x, y)
        apart, pixel = (
            own.separation(other.positions(x, y)),
            own.separation(self.positions(x + 1, y)),
        )
        return not np.any(apart > pixel)

    def _find_frame(self) -> Any:
        from astropy import coordinates
        from astropy.time import Time
        from astropy.wcs.utils import wcs_to_celestial_frame

        axes = self._wcs.wcs
        match axes.lngtyp.strip(), axes.radesys:
            case ("RA", "ICRS" | "FK5" | "FK4" | "FK4-NO-E") | ("GLON", _):
                return wcs_to_celestial_frame(self._wcs.celestial)
            case ("ELON", "ICRS" | "FK5"):
                year = 2000.0 if np.isnan(axes.equinox) else axes.equinox
                return coordinates.BarycentricMeanEcliptic(equinox=Time(year, format="jyear"))
            case ("SLON", _):
                return coordinates.Supergalactic()
        raise self._refusal(
            f"has coordinates that cannot be turned into ICRS (CTYPE {axes.ctype[axes.lng]!r}, "
            f"RADESYS {axes.radesys!r}): reproject it"
        )

    def _refusal(self, problem: str) -> BadInput:
        return BadInput(f"{quoted(self._name)} {problem}")
