"""Proving who a peer is and what it may do: the parts that services and clients share.

The security server itself is `securityd`, which builds on these. Other packages may use:

- `credentials`, `enrolment`, `renewal` and `tokens` to get, keep and renew a certificate.
- `permissions` for what a user may do to a file, `acls` for POSIX ACLs, and `audience` to compare
  whom two files admit.
- `rules` for what a policy allows, `guard` to apply it to open connections, and `refusals` to
  bound what is audited.
- `revocations` and `revoked_masters` to learn whose certificates no longer count.
- `address_book` for where the masters and the security server are, and `masters` to reach one.
- `tickets` to sign and check tickets, grants, receipts and handles.
- `certificates` to issue certificates, and `recovery` for the recovery key and sealed backups.
"""
