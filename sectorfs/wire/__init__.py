"""How messages and bytes travel between programs. What the messages mean is in `protocol`.

There are two kinds of connection. A control connection carries many typed calls at once, in both
directions. A bulk connection carries the bytes of extents, one exchange at a time.

Other packages may use:

- `messages` for the base classes of messages, `framing` to encode them, and `router` to match a
  request with its handler. These do no I/O.
- `control` to make control connections, and `rpc` (`Connection`, `Routes`) to use them.
- `bulk` to make bulk connections, `channel` to use them, and `pacing` to limit their rate.
- `srt`, `tunnel` and `tuning` for long links, and `shared_memory` for programs on one host.
- `tls` (`Credentials`) and `identity` (`Peer`, `Role`) to know who is at the other end.
"""
