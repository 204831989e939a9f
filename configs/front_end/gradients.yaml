# Oriented gradients. A detector adds each cell's colour to them.
name: gradients
