"""The broker as a program: its start, its files, its log and its end."""
