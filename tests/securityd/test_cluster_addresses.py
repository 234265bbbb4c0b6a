"""The first host moves to another address, and no other host's config is edited."""

import json

from sectorfs.auth.address_book import BOOK_FILE
from sectorfs.auth.tokens import Token
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for

NEW = "127.0.0.2"


def test_hosts_follow_the_head_and_one_that_was_down_is_told():
    def states():
        status = json.loads(cluster.sector("status", "--json").stdout)
        return [slave["state"] for slave in status["slaves"]]

    def knows(service):
        book = cluster.credentials(service) / BOOK_FILE
        return book.exists() and NEW in book.read_text()

    settings = {"master": {}}
    with Cluster(compute=False, settings=settings) as cluster:
        master, security = cluster.shape.master_port, cluster.shape.security_port
        cluster.stop(["slave-3"])
        with (cluster.mount / "log").open("wb", buffering=0) as log:
            log.write(b"before, ")
            cluster.sector("address", "add", NEW)
            wait_for(lambda: all(map(knows, ["master", "slave-1", "slave-2", "admin"])))
            cluster.stop(["master", "security", "slave-2"])
            settings["master"] = {"listen": f"{NEW}:{master}"}
            settings["security"] = {"listen": f"{NEW}:{security}"}
            cluster.configure()
            assert NEW not in cluster.config_file("slave-2").read_text()
            cluster.start(["master", "security", "slave-2"])
            log.write(b"and after")
        assert (cluster.mount / "log").read_bytes() == b"before, and after"

        cluster.sector("address", "remove", "127.0.0.1")
        listed = json.loads(cluster.sector("address", "list", "--json").stdout)
        assert [one["address"] for one in listed] == [f"{NEW}:{master}", f"{NEW}:{security}"]
        token = cluster.sector("token", "host", "desk").stdout.strip()
        assert Token.parse(token).security == f"{NEW}:{security}"

        cluster.log_file("slave-3").unlink()
        cluster.launch("slave-3")
        wait_for(lambda: "waiting for a master" in cluster.log_file("slave-3").read_text())
        assert states() == ["up", "up", "down"]
        cluster.sector("address", "learn", NEW, "--config-dir", cluster.folder / "config")
        wait_for(lambda: states() == ["up"] * 3)
