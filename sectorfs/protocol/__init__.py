"""The messages that Sector's services exchange, and what each one promises."""
