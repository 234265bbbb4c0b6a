import itertools

from tests.support.runner import source_of


class OneOffJobs:
    """Runs one-off jobs through the spool, by default on one small input."""

    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.folder = folder
        self._numbers = itertools.count()
        (folder / "in").write_text("one\ntwo\n")

    def script(self, function):
        (self.folder / f"{function.__name__}.py").write_text(source_of(function))
        return f"{self.folder}/{function.__name__}.py:{function.__name__}"

    def spec(self, program, keys):
        name = f"{self.folder.name}-{next(self._numbers)}"
        self.output = self.folder / name
        spec = {"input": str(self.folder / "in"), "output": str(self.output), "merge": True}
        if program:
            spec |= (
                {"command": program} if isinstance(program, str) else {"udf": self.script(program)}
            )
        return name, spec | keys

    def submit(self, program=None, **keys):
        self.job = self.cluster.submit(*self.spec(program, keys))
        return self.job

    def run(self, program=None, **keys):
        assert self.submit(program, **keys).wait(), self.job.read("failed")
        return self.output.read_text() if self.output.is_file() else self.output

    def failure(self, program=None, **keys):
        assert not self.submit(program, **keys).wait()
        assert not self.output.exists()
        return self.job.read("failed")
