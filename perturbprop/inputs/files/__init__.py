"""Reads passages, pairs and tables from files, standard input and Python objects."""
