"""A run on several processes: starting them, their part in it, and noticing when one dies or hangs."""
