"""Corpora: finding their files, and streaming their rows with every value exact."""
