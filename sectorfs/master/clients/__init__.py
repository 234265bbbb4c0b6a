"""Showing who the clients are and what they hold, and evicting one.

`service.ClientService` answers the requests of `protocol.clients`, and `user.sector.holders`.
"""
