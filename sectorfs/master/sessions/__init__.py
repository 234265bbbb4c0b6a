"""Clients' sessions: who they are, what they hold open and cache, and applying requests once.

The layers above add their handlers to `dispatcher.SessionDispatcher`, which calls each in a
transaction with the client's `session.SessionState`. They may also use `sessions.Sessions`,
`authority.Authority` (the security policy), `invalidation.Invalidator` and `services.SpeHosts`.
"""
