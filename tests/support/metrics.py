"""What a cluster's daemons say of themselves."""

import re
import urllib.request
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import wait_for


def address_of(cluster, service):
    found = re.findall(r"metrics at http://(\S+):(\d+)/", cluster.log_file(service).read_text())
    return found[-1][0], int(found[-1][1])


def text_of(cluster, service):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open("http://{}:{}/metrics".format(*address_of(cluster, service))) as reply:
        return reply.read().decode()


def value(cluster, service, name, **labels):
    families = text_string_to_metric_families(text_of(cluster, service))
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"sector_{name}" and labels.items() <= sample.labels.items()
    )


def requests_taken(cluster, service):
    families = text_string_to_metric_families(text_of(cluster, service))
    [samples] = [family.samples for family in families if family.name == "sector_requests"]
    return Counter({sample.labels["request"]: sample.value for sample in samples})


def wait_until_whole(cluster):
    """A service that is started again is ready before its peers have all found it."""
    hosts = cluster.shape.slaves
    wait_for(
        lambda: (
            value(cluster, "master", "slaves", state="up") == hosts
            and value(cluster, "sphered", "master_connected")
            and value(cluster, "sphered", "scheduler_hosts") == hosts
        ),
        "every slave and SPE host to be in use",
    )
