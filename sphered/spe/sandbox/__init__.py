"""The host's side of a sandbox: making it, talking to it, and holding it to its limits.

The rest of the SPE host uses `pool.SandboxPool`, `sandbox`, `channel` and `buffers`.
"""
