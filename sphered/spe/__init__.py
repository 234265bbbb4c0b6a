"""The SPE host: the service beside each slave that runs sphered's tasks in sandboxes.

An SPE (Sphere Processing Element) is a slot for one segment. `host` takes tasks, `attempt`
supervises each, and `transfer` moves its bytes, since a sandbox holds no keys. `sandbox` is the
host's side of a sandbox, and `worker` is what runs inside one.

Other packages may use `host.open_host`, `config.SpeConfig` and `failures`.
"""
