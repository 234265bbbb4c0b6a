"""Everything that touches the running kernel: the FUSE connection, the mount table and /proc.

The rest of the mount uses `interface` (the `Kernel` that handlers call), `callers` and `appends`
(what /proc says about a calling thread), `connection` (the real `Kernel`, and mounting) and `point`
(the folder to mount on). Only `patches`, with `_hooks.c`, changes how pyfuse3 and libfuse behave.
"""
