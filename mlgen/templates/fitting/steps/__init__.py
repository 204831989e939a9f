"""What one iteration of EM does."""
