"""The public functions and their results. Import them from `dpyseg` itself."""
