"""Many runs near a known one, with only their differences from it computed in low precision."""
