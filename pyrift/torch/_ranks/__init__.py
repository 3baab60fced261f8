"""One step over several ranks."""
