"""The engine's commands: `broker`, `compactor`, `gc`, `verify` and `recover`."""
