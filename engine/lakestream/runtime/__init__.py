"""Provides what every part of a process needs: tasks, byte budgets, backoff, memory and logging."""
