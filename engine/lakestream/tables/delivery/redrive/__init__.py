"""Tries a table's dead letters again. `rounds` has the steps, and why each happens once."""
