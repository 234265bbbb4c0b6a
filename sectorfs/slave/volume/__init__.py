"""What a slave keeps on its disk. All of it blocks, and none of it uses trio or the network.

`store.ExtentStore` is the interface to extents and blobs; `index`, `catalog`, `packs`, `records`
and `disk` are its parts, and a large write fills an `incoming.IncomingFile`. `label.LockedFolder`
and `store_id.StoreIdFile` make sure that a slave runs on its own store, and `watermark` keeps how
far the master's database had come.
"""
