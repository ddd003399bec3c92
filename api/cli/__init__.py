"""The `dpyseg` command."""
