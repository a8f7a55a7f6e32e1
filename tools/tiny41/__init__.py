"""What training tiny-v41 needs beyond `tiny`."""
