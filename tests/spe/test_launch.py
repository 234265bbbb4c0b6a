from tests.support.cluster import Cluster
from tests.support.waiting import wait_for


def test_a_sandbox_keeps_no_unmounted_mount_alive():
    with Cluster(slaves=1) as cluster:
        second = cluster.add_mount()
        (cluster.mount / "input").write_text("text")
        cluster.run_job("job", {"input": "input", "output": "output", "command": "cat"})
        cluster.run("fusermount3", "-u", second)
        wait_for(lambda: not cluster.is_running(second.name), "the mount to exit")
