from pathlib import Path

import pytest

PUBLIC_DATA = Path(__file__).absolute().parents[3] / "shared" / "data"


@pytest.fixture
def public_data():
    if not PUBLIC_DATA.is_dir():
        pytest.skip(f"the public data sets are not in {PUBLIC_DATA}")
    return PUBLIC_DATA


class Applications:
    """Runs applications through the spool, each with a new output in the test's folder."""

    def __init__(self, cluster, folder):
        self._cluster = cluster
        self._folder = folder
        self._count = 0
        self.job = None

    def run(self, app, source=None, keys=None, **params):
        output = self._submit(app, source, keys, params)
        assert self.job.wait(), self.job.read("failed")
        return output

    def refusal(self, app, source=None, keys=None, **params):
        output = self._submit(app, source, keys, params)
        assert not self.job.wait()
        assert not output.exists()
        reason = self.job.read("failed")
        assert "Traceback" not in reason
        return reason

    def _submit(self, app, source, keys, params):
        self._count += 1
        output = self._folder / f"output-{self._count}"
        spec = {"app": app, "output": str(output), "params": params, **(keys or {})}
        if source:
            spec["input"] = [*map(str, source)] if isinstance(source, list) else str(source)
        self.job = self._cluster.submit(f"{self._folder.name}-{self._count}", spec)
        return output


@pytest.fixture
def apps(cluster, folder):
    return Applications(cluster, folder)
