"""The script through the planner, on the stock path. This is the only part of the doctor that needs torch."""
