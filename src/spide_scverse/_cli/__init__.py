"""The command `spide`."""
