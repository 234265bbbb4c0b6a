import csv
import io
import shutil

import numpy as np
import pytest

fits = pytest.importorskip("astropy.io.fits")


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
    sky = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": ra, "CRVAL2": 5}
    header = fits.Header({**sky, "CRPIX1": x + 1, "CRPIX2": y + 1, "CDELT1": -1e-4, "CDELT2": 1e-4})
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
