"""Arrays of any library, as the addresses, types and streams that librift takes."""
