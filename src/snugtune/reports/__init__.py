"""From run folders to one HTML page."""
