"""Names, attributes and rights, as POSIX has them."""
