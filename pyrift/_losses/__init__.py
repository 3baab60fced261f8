"""What lies between `pyrift.losses` and librift."""
