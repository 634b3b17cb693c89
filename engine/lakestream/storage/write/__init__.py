"""The write path: validate, buffer, upload, commit and answer."""
