import csv
import gzip
import io
import shutil

import numpy as np
import pytest

from sphered.api import BadInput
from udfs import sky

fits = pytest.importorskip("astropy.io.fits")
wcs = pytest.importorskip("astropy.wcs")

TANGENT = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 120.0, "CRVAL2": 5.0}
PLAIN = TANGENT | {"CRPIX1": 41, "CRPIX2": 31, "CD1_1": -3e-4, "CD2_2": 3e-4}
SIP = {"A_ORDER": 2, "B_ORDER": 2, "A_2_0": 2e-3, "B_0_2": 2e-3, "CRPIX1": 1, "CRPIX2": 1}
AT_ORIGIN = {"CRVAL1": 0.0, "CRVAL2": 0.0}


def add_star(pixels, x, y, flux, width=1.0):
    rows, columns = np.indices(pixels.shape)
    light = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * width**2))
    pixels += (flux * light / light.sum()).astype(pixels.dtype)


def field(ra, x, y):
    """One very red star, among things that the search must pass over."""
    random = np.random.default_rng(ra)
    blue, red = random.normal(10, 1, (2, 100, 120))
    add_star(red, x, y, 900)
    add_star(blue, x, y, 60)
    for pixels in (blue, red):
        add_star(pixels, 20, 20, 900)
    add_star(red, 90, 30, 9000, width=5)  # a galaxy
    red[80, 20] += 900  # a cosmic ray
    red[:3] = np.nan
    axes = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": ra, "CRVAL2": 5}
    header = fits.Header(
        {**axes, "CRPIX1": x + 1, "CRPIX2": y + 1, "CDELT1": -1e-4, "CDELT2": 1e-4}
    )
    bands = [fits.ImageHDU(blue, header, name="I"), fits.ImageHDU(red, header, name="Z")]
    file = io.BytesIO()
    fits.HDUList([fits.PrimaryHDU(), *bands]).writeto(file)
    return file.getvalue()


def found_in(output):
    return list(csv.DictReader(io.StringIO(output.read_text()), delimiter="\t"))


def places(rows):
    return {(int(row["x"]), int(row["y"])) for row in rows}


def test_only_red_point_sources_are_found_in_indexed_images(apps, cluster, folder):
    records = [field(100 + n, 50 + n, 60) for n in range(3)]
    (folder / "sky.dat").write_bytes(b"".join(records))
    (folder / "sky.dat.idx").write_bytes(np.cumsum([0, *map(len, records)], dtype="<i8").tobytes())
    output = apps.run("sky", folder / "sky.dat", {"segment_size": "200K"}, blue="i", red="z")
    rows = sorted(found_in(output), key=lambda row: row["ra"])
    assert [(float(row["ra"]), float(row["dec"])) for row in rows] == [(100, 5), (101, 5), (102, 5)]
    assert places(rows) == {(50, 60), (51, 60), (52, 60)}
    assert [float(row["colour"]) for row in rows] == pytest.approx([2.94] * 3, abs=0.3)

    spec = {"input": str(folder / "sky.dat"), "output": str(folder / "direct"), "merge": True}
    udf = {"udf": "udfs.sky:find_red_sources", "params": {"blue": "i", "red": "z"}}
    cluster.run_job(folder.name, spec | udf)
    lines = output.read_text().splitlines()[1:]
    assert (folder / "direct").read_text().splitlines() == sorted(lines)
    assert "has the bands ['i', 'z']" in apps.refusal("sky", folder / "sky.dat", blue="g", red="z")


@pytest.mark.parametrize(
    ("pattern", "blue", "red", "flux", "colour"),
    [("reprojected_sdss_{}.fits.bz2", "g", "i", 20, 4), ("gc_2mass_{}.fits", "j", "k", 20000, 4.5)],
)
def test_sources_planted_in_real_images_are_found(
    apps, folder, public_data, pattern, blue, red, flux, colour
):
    for band in (blue, red):
        shutil.copy(public_data / pattern.format(band), folder / f"real-{band}.fits")
    params = {"blue": blue, "red": red, "colour": colour}
    before = places(found_in(apps.run("sky", folder / "real-*", **params)))
    planted = {(100, 100), (602, 155), (255, 431)}
    pixels, header = fits.getdata(public_data / pattern.format(red), header=True)
    for x, y in planted:
        add_star(pixels, x, y, flux)
    fits.writeto(folder / f"planted-{red}.fits", pixels, header)
    after = places(
        found_in(
            apps.run(
                "sky", [folder / f"real-{blue}.fits", folder / f"planted-{red}.fits"], **params
            )
        )
    )
    assert after - before == planted


def test_a_file_that_is_no_image_is_named(apps, folder):
    (folder / "notes.fits").write_text("not an image\n")
    reason = apps.refusal("sky", folder / "notes.fits", blue="g", red="i")
    assert "notes.fits' holds something that is not FITS" in reason


class Rows(list):
    write = list.append


def position(red_header, blue_header=None, extensions=()):
    """Where the search puts a red star at pixel (40, 30)."""
    blue, red = np.random.default_rng(1).normal(10, 1, (2, 60, 80))
    add_star(red, 40, 30, 900)
    bands = [
        fits.ImageHDU(blue, fits.Header(blue_header or red_header), name="G"),
        fits.ImageHDU(red, fits.Header(red_header), name="I"),
    ]
    fits.HDUList([fits.PrimaryHDU(), *bands, *extensions]).writeto(file := io.BytesIO())
    sky.search_field(
        sky.placed_images("a.fits", file.getvalue(), ["g", "i"]), rows := Rows(), "g", "i", 2, 10
    )
    (row,) = rows
    return pytest.approx([float(value) for value in row.split()[:2]], abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "icrs"),
    [
        ({}, [120, 5]),
        ({"CTYPE1": "DEC--TAN", "CTYPE2": "RA---TAN", "CRVAL1": 5, "CRVAL2": 120}, [120, 5]),
        # The centre of the galaxy, the summer solstice, and 3C 273 in B1950.
        ({"CTYPE1": "GLON-TAN", "CTYPE2": "GLAT-TAN", **AT_ORIGIN}, [266.40499, -28.93618]),
        ({"CTYPE1": "ELON-TAN", "CTYPE2": "ELAT-TAN", **AT_ORIGIN, "CRVAL1": 90}, [90, 23.43928]),
        ({"EQUINOX": 1950.0, "CRVAL1": 186.638525, "CRVAL2": 2.328694}, [187.27792, 2.05239]),
    ],
)
def test_positions_are_icrs_whatever_the_frame_and_the_order_of_axes(keys, icrs):
    assert icrs == position(PLAIN | keys)


def test_distortion_is_applied_from_polynomials_and_from_tables():
    polynomial = PLAIN | SIP | {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP"}
    corrected = PLAIN | {"CRPIX1": 1 - 2e-3 * 40**2, "CRPIX2": 1 - 2e-3 * 30**2}
    assert position(corrected).expected == position(polynomial)

    shifted = wcs.WCS(fits.Header(PLAIN))
    table = wcs.DistortionLookupTable(np.full((20, 20), 5, np.float32), (1, 1), (1, 1), (8, 8))
    shifted.cpdis1 = shifted.cpdis2 = table
    primary, *extensions = shifted.to_fits()
    expected = position(PLAIN | {"CRPIX1": 36, "CRPIX2": 26}).expected
    assert expected == position(primary.header, extensions=extensions)


@pytest.mark.parametrize(
    ("red", "blue", "cause"),
    [
        ({}, None, "no celestial WCS"),
        (TANGENT, None, "no celestial WCS"),
        (PLAIN | {"CTYPE1": "LINEAR", "CTYPE2": "LINEAR"}, None, "no celestial WCS"),
        (PLAIN | {"CTYPE2": "GLAT-TAN"}, None, "WCS that cannot be used"),
        (PLAIN | {"CTYPE1": "HPLN-TAN", "CTYPE2": "HPLT-TAN"}, None, "cannot be turned into ICRS"),
        (PLAIN | {"RADESYS": "GAPPT"}, None, "cannot be turned into ICRS"),
        (PLAIN | SIP, None, "add -SIP"),
        (PLAIN, PLAIN | {"CD1_1": 3e-4}, "reprojected to the same pixels"),
    ],
)
def test_an_image_whose_place_on_the_sky_is_unknown_is_refused(red, blue, cause):
    with pytest.raises(BadInput, match=cause):
        position(red, blue)


def test_a_job_names_the_image_that_has_no_wcs(apps, folder):
    fits.writeto(folder / "raw-g.fits", np.ones((20, 20)))
    reason = apps.refusal("sky", folder / "raw-g.fits", blue="g", red="i")
    assert "raw-g.fits' has no celestial WCS" in reason


def test_plain_and_compressed_images_may_be_mixed(apps, folder):
    (folder / "a.fits").write_bytes(field(100, 50, 60))
    (folder / "b.fits.gz").write_bytes(gzip.compress(field(101, 51, 60)))
    output = apps.run("sky", folder / "*.fits*", blue="i", red="z")
    assert places(found_in(output)) == {(50, 60), (51, 60)}


@pytest.mark.parametrize("calibration", [{"BUNIT": "ADU"}, {"MAGZPT": 24.0}])
def test_the_default_zero_point_is_not_assumed_for_another_calibration(calibration):
    fits.writeto(file := io.BytesIO(), np.ones((20, 20)), fits.Header(PLAIN | calibration))
    with pytest.raises(BadInput, match="zero_points"):
        sky.placed_images("a-g.fits", file.getvalue(), ["g"])
    (image,) = sky.placed_images("a-g.fits", file.getvalue(), ["g"], {"G": 25})
    assert image.zero_point == 25
