"""The master: the namespace, sessions, leases, locks and the spool, over one SQL store."""
