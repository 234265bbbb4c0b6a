"""The slave's network side.

Clients connect to `listener.BulkListener`, or through `rendezvous` for SRT, and
`service.DataService` answers them. `membership.Membership` keeps the connection to the master,
whose requests go to `orders.Orders`. `maintenance` has the background work on the store.
"""
