"""The Responses API, as a chat in other words."""
