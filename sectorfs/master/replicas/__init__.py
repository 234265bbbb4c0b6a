"""All that the master knows and decides about slaves, and about the copies that they hold.

Other packages use `service.Replicas`. Compaction and the backup also read its `state`
(`state.ReplicaState`), with the types in `catalog` and `registry` and the rules in `placement`. The
master's metrics use `overview`.

The modules fall into three groups:
- Those that decide do no I/O beyond the store, and are told the time. `state` joins them:
  `registry` (the slaves), `catalog` (the extents), `grants`, `policies`, `affinity`, `placement`,
  `extent_manager`, `repair` and `reconciler`.
- Those that carry decisions out are `connections`, `connected_slave`, `admin_tasks`, `transports`
  and `routes`.
- Those that report to users are `overview`, `files`, `warnings`, `retirement` and `fsck`.
"""
