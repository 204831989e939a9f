"""What every other part may use: errors, devices, seeds, ranks, files and the memory budget."""
