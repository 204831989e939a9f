"""TensorBoard, figures, tables and progress bars."""
