"""The same work in PySpark's DataFrames, on all of this machine's cores."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

CORES = len(os.sched_getaffinity(0))


@contextlib.contextmanager
def spark_session(partitions: int) -> Iterator[SparkSession]:
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "spark.master": f"local[{CORES}]",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.memory": "6g",
            "spark.local.dir": scratch,
            "spark.log.level": "ERROR",
            "spark.ui.enabled": False,
            "spark.ui.showConsoleProgress": False,
            "spark.shuffle.compress": False,
            "spark.buffer.pageSize": "2m",  # or each small broadcast clears a huge page
            "spark.sql.adaptive.enabled": False,
            "spark.sql.shuffle.partitions": partitions,
            "spark.sql.inMemoryColumnarStorage.compressed": False,
            "spark.sql.optimizer.inSetConversionThreshold": 1000,  # so that batches are skipped
        }
        with SparkSession.builder.config(map=settings).getOrCreate() as spark:
            yield spark


def sort_lines(spark: SparkSession, source: Path, folder: Path) -> None:
    spark.read.text(str(source), lineSep="\n").orderBy("value").write.text(str(folder))


class SparkGraph:
    def __init__(self, spark: SparkSession, edges: Path) -> None:
        self._spark = spark
        given = spark.read.csv(str(edges), "vertex long, neighbour long", sep="\t")
        arcs = given.union(given.select("neighbour", "vertex"))
        self._arcs = arcs.repartition("vertex").sortWithinPartitions("vertex").cache()
        self._arcs.count()

    def path(self, source: int, target: int) -> list[int]:
        """As Sphere searches: from both ends, a level at a time, with the levels distributed."""
        frontiers = [self._seed(source), self._seed(target)]
        seen, sizes = list(frontiers), [1, 1]
        while source != target and all(sizes):
            side = int(sizes[1] < sizes[0])
            frontiers[side] = self._next_level(frontiers[side], seen[side]).localCheckpoint()
            seen[side] = seen[side].union(frontiers[side])
            other = sql.broadcast(frontiers[1 - side].withColumnRenamed("path", "rest"))
            joined = frontiers[side].join(other, "vertex", "left")
            meeting = sql.when(sql.col("rest").isNotNull(), sql.struct("path", "rest"))
            sizes[side], met = joined.agg(sql.count("*"), sql.min(meeting)).first()
            if met:
                path = met["path"] + met["rest"][-2::-1]
                return path[::-1] if side else path
        return [source] if source == target else []

    def _seed(self, vertex: int) -> DataFrame:
        row = self._spark.range(vertex, vertex + 1, numPartitions=1)
        return row.select(sql.col("id").alias("vertex"), sql.array("id").alias("path"))

    def _next_level(self, frontier: DataFrame, seen: DataFrame) -> DataFrame:
        reached = self._arcs.join(sql.broadcast(frontier), "vertex").groupBy("neighbour")
        level = reached.agg(sql.min("path").alias("path")).withColumnRenamed("neighbour", "vertex")
        level = level.join(sql.broadcast(seen.select("vertex")), "vertex", "left_anti")
        return level.withColumn("path", sql.array_append("path", sql.col("vertex")))

    def path_by_lookups(self, source: int, target: int) -> list[int]:
        """Another algorithm, for levels that fit in the driver: Spark only finds neighbours."""
        paths = [{source: [source]}, {target: [target]}]
        frontiers = [[source], [target]]
        while not (met := paths[0].keys() & paths[1].keys()) and all(frontiers):
            side = int(len(frontiers[1]) < len(frontiers[0]))
            found = self._arcs.where(f"vertex in ({','.join(map(str, frontiers[side]))})").toArrow()
            parents = dict(zip(*(found[n].to_pylist() for n in (1, 0)), strict=True))
            frontiers[side] = list(parents.keys() - paths[side].keys())
            paths[side] |= {each: [*paths[side][parents[each]], each] for each in frontiers[side]}
        return next((paths[0][each] + paths[1][each][-2::-1] for each in met), [])
