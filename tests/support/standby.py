"""A cluster that can be given a standby master."""

from sectorfs.auth.address_book import BOOK_FILE
from sectorfs.cli.ports import LOOPBACK
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for


class TwoMasters(Cluster):
    def __init__(self):
        super().__init__(compute=False, slaves=2)
        self.url = None
        self._standby = f"{LOOPBACK}:{self._ports.choose(0)[0]}"

    def services(self):
        return super().services() + (["master-2"] if self.url else [])

    def settings_of(self, service):
        settings = super().settings_of(service)
        if service == "master-2":
            return {**settings, "listen": self._standby, "database": self.url}
        return settings

    def add_standby(self, url):
        """Once the metadata has been moved there. No other config names it."""

        def knows(service):
            book = self.credentials(service) / BOOK_FILE
            return book.exists() and self._standby in book.read_text()

        self.up()
        self.url = url
        self.configure()
        self.up()
        wait_for(lambda: all(map(knows, ["slave-1", "slave-2", "admin"])), "hosts to learn of it")

    def serving(self):
        def has_the_lock(master):
            log = self.log_file(master).read_text()
            return log.rfind("taking over") > log.rfind("not serving")

        (master,) = filter(has_the_lock, ["master", "master-2"])
        return master

    def terms_of(self, master):
        return self.log_file(master).read_text().count("taking over")
