"""What the families that see share: pixel settings, patch geometry, positions and towers."""
