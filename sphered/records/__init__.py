"""The one place that decides what is packed, what is text, what is a header and where records end.

A file is read rightly, or refused with the key that settles the doubt. Bytes come from a `Stored`,
so no I/O happens here. From the bottom up:

- `packing` and `text` turn stored bytes into clean text.
- `dialects` reads rows. `sniffing`, `headers` and `tables` work out a table from its start, and
  `checks` holds the rest to that. `results` does the like for what a program writes.
- `plan`, `boundaries`, `index` and `splitting` cut files into segments, and those into records.
- `keys` says which bucket a record goes to, and sorts.
- `shape` sums up what a program wrote.

Other packages may use every module.
"""
