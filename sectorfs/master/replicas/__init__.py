"""All that the master knows and decides about slaves and the copies that they hold."""
