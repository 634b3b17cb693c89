"""Object stores: a folder, S3 and its kin."""
