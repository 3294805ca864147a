"""What surrounds a kernel: its files, its verification and its timing. Nothing here prints."""
