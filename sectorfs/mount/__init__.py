"""The FUSE mount: it answers the kernel's requests with the client, and keeps the kernel's caches
true to the cluster.

Its parts, lowest first. Each imports only from those before it.

    kernel/     the live connection to the kernel, /proc, and every patch of pyfuse3 and libfuse
    cache/      what the kernel and the mount cache. Start with `cache/protocol.py`
    virtual/    the `.replicas` and `.cluster` trees
    ops/        one handler for each FUSE request
    daemon.py   runs one mount

Other packages may use `daemon.run_mount`, `options.parse_options` and `kernel.point`. To run the
handlers without mounting, give `ops.assembly.build_handlers` a `kernel.interface.Kernel`.
"""
