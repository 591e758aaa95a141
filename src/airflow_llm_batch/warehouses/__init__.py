"""The tables that results are loaded into."""
