"""What several families share. A family holds and calls these parts, and never imports another family."""
