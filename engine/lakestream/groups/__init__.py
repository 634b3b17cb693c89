"""Runs consumer groups: their state machine, their committed offsets and their coordinator."""
