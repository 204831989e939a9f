"""Where the two halves meet: template models as the primitives of compositions."""
