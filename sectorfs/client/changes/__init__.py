"""A mount's change log: changes that are made under leases on folders, and sent in batches.

protocol/changes.py says what a lease covers. The `view` holds what this client knows of its leased
folders, and `leases` takes them and gives them back. `names` and `open_files` check a change
against the view, apply it there, and add it to the `log`, which stores the bytes (`space`) and has
the master apply each batch. A change that they cannot settle by themselves goes to the master as a
single request. If the log is lost, `losses` has the calls that must hear of it.

Other packages may use `tree.LoggedTree`, `logged_file.LoggedFile` and `view.ABSENT`.
"""
