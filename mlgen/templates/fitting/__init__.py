"""EM: its training set, start, schedule and report."""
