"""The handlers of every API but those of groups and logins."""
