"""All SQL, and its migrations."""
