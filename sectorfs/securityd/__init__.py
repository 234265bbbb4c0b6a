"""The security server: it keeps the accounts, acts as the cluster's CA and writes the audit log.

It is not on the path of any file operation. It hands each master a policy, from which the master
decides alone. `server` answers requests, `accounts` and `members` decide what they change, `state`
stores the result, and `publisher` sends it to the masters.

Only `cli` uses this package: `ca` and `state` to make or restore a cluster, and `config`.
"""
