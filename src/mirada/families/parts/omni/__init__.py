"""What Qwen's Omni models share. Of each, Mirada runs the thinker: the part that sees, hears and writes text."""
