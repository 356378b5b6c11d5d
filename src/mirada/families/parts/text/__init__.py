"""The configs of the language models that several families are built on."""
