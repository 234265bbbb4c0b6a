"""The background work of snapshots: schedules, giving space back, and the admin's list.

`service.py` is the interface. `fs/snapshots.py` takes and drops them, and `meta/history` stores
what they show.
"""
