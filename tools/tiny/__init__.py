"""How the demo model and its drafters are made: data, training and storage."""
