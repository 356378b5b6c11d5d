"""What the routes that take prompts without a template share, and what each adds."""
