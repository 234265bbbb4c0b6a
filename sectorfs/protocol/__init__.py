"""The messages that Sector's services exchange, and what each one promises. No I/O happens here.

Other packages may use every module. A request's docstring is its contract.

- Between a client and the master: `sessions`, `namespace`, `files`, `changes` and `extents`.
- Between a client and a slave: `data`. The master chooses the transport, in `links`.
- Between the master and its slaves or admins: `cluster`. Between it and sphered: `jobs`.
- To the security server: `security`.
- Arithmetic that both sides must agree on: `slices`, and `blocks` for checksums.
"""
