"""Plans the changes that bring the engine's catalog in line with the resources."""
