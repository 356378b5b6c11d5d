"""What the families that hear share: log-mel features, their windows, and Whisper's blocks."""
