"""What GLM-4V and GLM-OCR share."""
