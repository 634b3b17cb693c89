"""The transactions in which a mirror stores what it has read."""
