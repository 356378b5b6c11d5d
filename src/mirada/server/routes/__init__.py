"""The routes. Each module has a list `ROUTES`, and is served once it is named here."""

MODULES = (
    "chat",
    "completions",
    "responses",
    "embeddings",
    "audio",
    "sglang",
    "experts",
    "tokens",
    "utility",
    "monitoring",
    "playground",
)
