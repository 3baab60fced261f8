"""The check_*.py files need the emulated library, so test_emulation.py gives them a process."""
