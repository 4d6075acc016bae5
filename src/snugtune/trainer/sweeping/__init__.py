"""Trying settings against each other, and stopping the losers early."""
